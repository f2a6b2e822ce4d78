"""llama.cpp through its C interface, batched as its `parallel` example does."""

import ctypes
import time
from collections import deque
from typing import Any

import llama_cpp as lib
import numpy as np
from llama_cpp._logger import set_verbose

from benchmarks.peers.engine import Engine, Settings
from benchmarks.peers.points import DECODE_STEPS, Point, Prompts, shared_length
from benchmarks.peers.weights import PEER_TYPES, Model

_BATCH_TOKENS = 2048
_CACHE_TYPES = {"f32": lib.GGML_TYPE_F32, "f16": lib.GGML_TYPE_F16, "q8_0": lib.GGML_TYPE_Q8_0}
_Row = tuple[int, int, int, bool]  # sequence, position, token, and whether it yields a token


class Adapter(Engine):
    def __init__(self, model: Model, threads: int) -> None:
        super().__init__(model, threads)
        set_verbose(False)
        lib.llama_backend_init()
        self._loaded: dict[str, Any] = {}
        self._context: Any = None
        self._batch = lib.llama_batch_init(_BATCH_TOKENS, 0, 1)

    def version(self) -> str:
        return f"llama-cpp-python {lib.__version__}"

    def best(self, point: Point) -> Settings:
        """As tried with SmolLM2-135M on Ice Lake. Try bf16 again on a CPU that multiplies it.

        bf16 weights lose 7 to 16%, an f32 cache 20% or more, and a ubatch of 128 a quarter.
        Flash attention gains up to 70%, but loses 10% when decoding at long context. A unified
        cache, in which sequences share the prefix's cells, gains 50% in the job and none elsewhere.
        """
        return {
            "weights": PEER_TYPES[self.model.quantize],
            "cache": "f16",
            "ubatch": "512",
            "flash": "off" if point.kind == "decode" and point.length > 1024 else "on",
            "unified": "on" if point.kind == "job" else "off",
        }

    def configure(self, point: Point, settings: Settings) -> None:
        if self._context:
            lib.llama_free(self._context)
        if (dtype := settings["weights"]) not in self._loaded:
            path, defaults = bytes(self.model.gguf(dtype)), lib.llama_model_default_params()
            self._loaded[dtype] = lib.llama_model_load_from_file(path, defaults)
        weights, params = self._loaded[dtype], lib.llama_context_default_params()
        assert weights, "llama.cpp could not load the model"
        params.n_ctx = point.batch * -(-(point.length + DECODE_STEPS) // 256) * 256
        params.n_seq_max = point.batch
        params.n_batch, params.n_ubatch = _BATCH_TOKENS, int(settings["ubatch"])
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type = int(settings["flash"] == "on")
        params.type_k = params.type_v = _CACHE_TYPES[settings["cache"]]
        params.kv_unified = settings["unified"] == "on"
        self._context = lib.llama_init_from_model(weights, params)
        assert self._context, "llama.cpp refused these settings"
        self._memory = lib.llama_get_memory(self._context)
        self._vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(weights))
        self._filled = False
        self._run([(0, 0, 0, True)])  # maps the weights in

    def generate(self, prompts: Prompts, lengths: list[int]) -> Prompts:
        lib.llama_memory_clear(self._memory, False)
        if shared := shared_length(prompts):
            self._run([(0, at, prompts[0][at], False) for at in range(shared)])
            for sequence in range(1, len(prompts)):
                lib.llama_memory_seq_cp(self._memory, 0, sequence, -1, -1)
        waiting = deque(
            (sequence, at, prompt[at], at == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for at in range(shared, len(prompt))
        )
        answers: Prompts = [[] for _ in prompts]
        rows: list[_Row] = []
        while rows or waiting:
            rows += [waiting.popleft() for _ in range(min(len(waiting), _BATCH_TOKENS - len(rows)))]
            following, rows = self._run(rows), []
            for row in following:
                answers[sequence := row[0]].append(row[2])
                if len(answers[sequence]) < lengths[sequence]:
                    rows.append(row)
                else:
                    lib.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        return answers

    def decode(self, prompts: Prompts, steps: int) -> float:
        if not self._filled:
            self._fill([prompt[:-1] for prompt in prompts])
        rows = [(sequence, len(p) - 1, p[-1], True) for sequence, p in enumerate(prompts)]
        for sequence, position, *_ in rows:
            lib.llama_memory_seq_rm(self._memory, sequence, position, -1)
        rows = self._run(rows)
        start = time.perf_counter()
        for _ in range(steps):
            rows = self._run(rows)
        return time.perf_counter() - start

    def logits(self, ids: list[int]) -> np.ndarray:
        """After each token but the last. They hold until the next call."""
        lib.llama_memory_clear(self._memory, False)
        self._run([(0, at, token, True) for at, token in enumerate(ids[:-1])])
        shape = (len(ids) - 1, self._vocab)
        return np.ctypeslib.as_array(lib.llama_get_logits(self._context), shape)

    def _fill(self, prompts: Prompts) -> None:
        """Long contexts are copies of the first, each in cells of its own: a step costs as much."""
        lib.llama_memory_clear(self._memory, False)
        computed = prompts[:1] if len(prompts[0]) > 256 else prompts
        for sequence, prompt in enumerate(computed):
            self._run([(sequence, at, token, False) for at, token in enumerate(prompt)])
        state = (ctypes.c_uint8 * lib.llama_state_seq_get_size(self._context, 0))()
        size = lib.llama_state_seq_get_data(self._context, state, len(state), 0)
        for sequence in range(len(computed), len(prompts)):
            copied = lib.llama_state_seq_set_data(self._context, state, size, sequence)
            assert copied, "llama.cpp could not copy a context"
        self._filled = True

    def _run(self, rows: list[_Row]) -> list[_Row]:
        """One step. Returns the rows that feed its new tokens."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.seq_id[i][0], batch.pos[i], batch.token[i], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        status = lib.llama_decode(self._context, batch)
        assert status == 0, f"llama_decode returned {status}"
        if not (asked := [row for row in rows if row[3]]):
            return []
        # numpy's argmax is quicker than the greedy sampler, which first copies the logits.
        logits = lib.llama_get_logits(self._context)
        tokens = np.ctypeslib.as_array(logits, (len(asked), self._vocab)).argmax(1).tolist()
        return [(row[0], row[1] + 1, new, True) for row, new in zip(asked, tokens, strict=True)]
