"""Times drafting where it should help, and where it can only cost.

python -m benchmarks.drafting [MODEL] [--draft MODEL] [--speculate K] [--batch N]
"""

import argparse
import statistics
from contextlib import ExitStack

from fastgen import FastGen, GenArgs

CODE = '''\
def load_scores(path):
    """Read a file with one name and one score on each line."""
    scores = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            name, _, value = line.partition(",")
            if not value:
                raise ValueError(f"line {number} has no score")
            scores[name.strip()] = float(value)
    return scores


def best(scores, count=3):
    ranked = sorted(scores.items(), key=lambda item: item[1], reverse=True)
    return [name for name, _ in ranked[:count]]
'''
PROMPTS = {
    "code edit": f"```python\n{CODE}```\n\n"
    "Rewrite this code with the variable `scores` renamed to `marks` everywhere.",
    "free text": "Write a long story about a lighthouse keeper who finds a message in a bottle.",
}


QUESTIONS = {  # for a draft model
    "science": "Explain why the sky is blue, and why sunsets are red.",
    "advice": "I have a job interview tomorrow. How should I prepare for it?",
    "code": "Write a Python function that checks whether a number is prime, and explain it.",
}


def answer(gen: FastGen, prompt: str, args: GenArgs) -> tuple[list[list[int]], float]:
    """The tokens, and how many of them came each second after the prompt was read."""
    completions = gen.chat([[{"role": "user", "content": prompt}]], args)
    decoding = [phase for phase in gen.stats.phases if phase.name in ("graph", "eager")]
    seconds = sum(p.time for p in gen.stats.phases if p.name in ("warmup", "graph", "eager"))
    return [c.token_ids for c in completions], sum(phase.tokens for phase in decoding) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", metavar="MODEL", help="default: guess from the context")
    parser.add_argument("--draft-quantize", metavar="SCHEME")
    parser.add_argument("--speculate", type=int, metavar="K", help="default: 15, or --draft's own")
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="samples of each prompt")
    parser.add_argument("--max-tokens", type=int, default=160, metavar="N")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="X")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    given = parser.parse_args()
    if given.speculate is None and not given.draft:
        given.speculate = 15
    if given.speculate == 0 or given.rounds < 1 or given.max_tokens < 2:
        parser.error("give --speculate and --rounds of at least 1, and --max-tokens of at least 2")
    args = GenArgs(given.max_tokens, temperature=given.temperature, seed=0, n=given.batch)
    settings = {name: getattr(given, name) for name in ("speculate", "draft", "draft_quantize")}

    with ExitStack() as stack:
        gens = {
            k: stack.enter_context(FastGen.build(given.model, max_batch=given.batch, **chosen))
            for k, chosen in enumerate(({}, settings))
        }
        print("prompt     tokens  plain tok/s  drafting tok/s  ratio (range)     same tokens")
        for name, prompt in (QUESTIONS if given.draft else PROMPTS).items():
            rates: dict[int, list[float]] = {k: [] for k in gens}
            answers = set()
            for index in range(given.rounds):
                for k in sorted(gens, reverse=index % 2 == 1):
                    tokens, rate = answer(gens[k], prompt, args)
                    answers.add(repr(tokens))
                    rates[k].append(rate)
            plain, drafting = rates.values()
            ratios = [fast / slow for slow, fast in zip(plain, drafting, strict=True)]
            print(
                f"{name:<11}{sum(map(len, tokens)):>6}{statistics.median(plain):>13.1f}"
                f"{statistics.median(drafting):>16.1f}{statistics.median(ratios):>7.2f}"
                f" ({min(ratios):.2f}-{max(ratios):.2f}) {'yes' if len(answers) == 1 else 'no'}"
            )


if __name__ == "__main__":
    main()
