"""A scheduler that tests run both in this process and over Ray."""

from tests.engine.helpers import ids, seeded

LENGTH = 20
# The step of the prefill, the step of the insert, the slot, and the prompt. Two share pages.
ARRIVALS = [(0, 0, 2, ids(5, 1)), (0, 3, 0, ids(40, 2)), (4, 9, 1, ids(32, 2)), (6, 22, 2, ids(17))]


def solo(gen):
    return [
        gen.generate([prompt], seeded(LENGTH, seed))[0].token_ids
        for seed, (*_, prompt) in enumerate(ARRIVALS)
    ]


def staggered(engine):
    state, prefixes, owners = engine.init_decode_state(), {}, {}
    answers = [[] for _ in ARRIVALS]
    for step in range(22 + LENGTH + 1):
        for index, (prefilled, inserted, slot, prompt) in enumerate(ARRIVALS):
            if step == prefilled:
                args = seeded(LENGTH, index, logprobs=None)
                prefixes[index] = engine.prefill(prompt + [0] * 7, len(prompt), args)
            if step == inserted:
                state, owners[slot] = engine.insert(prefixes[index], state, slot), index
        state, result = engine.generate(state)
        for slot in range(engine.slots):
            got = result.get_result_at_slot(slot)
            assert (got.tokens.shape, got.valid.shape, got.lengths.shape) == ((1, 1), (1, 1), (1,))
            assert got.valid.item() == (slot in owners)
            if slot in owners:
                (answer := answers[owners[slot]]).append(got.tokens.item())
                assert got.lengths.item() == len(answer)
                if len(answer) == LENGTH:
                    engine.free_resource(slot)
                    del owners[slot]
    return answers
