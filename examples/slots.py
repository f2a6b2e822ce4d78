"""A first-come, first-served scheduler on two slots: python examples/slots.py MODEL [RAY]"""

import sys

from fastgen import GenArgs
from fastgen.slots import SlotEngine

PROMPTS = ["Once upon a time", "The little dog", "One day, Lily"]


def main(model: str, ray: str | None = None) -> None:
    waiting, running = list(PROMPTS), dict[int, list[int]]()
    with SlotEngine.build(model, GenArgs(24, temperature=0), slots=2, ray=ray) as engine:
        state = engine.init_decode_state()
        while waiting or running:
            for slot in range(engine.slots):
                if waiting and slot not in running:
                    running[slot] = engine.encode(waiting.pop(0))
                    state = engine.insert(engine.prefill(running[slot]), state, slot)
            state, result = engine.generate(state)
            for slot, ids in list(running.items()):
                got = result.get_result_at_slot(slot)
                if got.valid.item() and got.tokens.item() not in engine.eos_ids:
                    ids.append(got.tokens.item())
                else:
                    print(engine.decode(running.pop(slot)))
                    engine.free_resource(slot)


if __name__ == "__main__":
    main(*sys.argv[1:])
