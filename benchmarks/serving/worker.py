"""The half of the check that runs in vLLM's environment. It does not import qtensor.

    python worker.py JOBS.json

Each job runs in a forked process, and writes its result beside its log. vLLM stays on the loopback interface.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",  # even when eager, it would compile its sampler in every job
}

import torch
import vllm
import vllm.v1.worker.cpu_worker
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams, distributed
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

OPTIONS = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 320, "max_num_batched_tokens": 512}
DRAFTS = ("DeepSeekMTPModel", "Glm4MoeMTPModel", "Qwen3NextMTP", "Qwen3_5MTP", "Qwen3_5MoeMTP")


def start(job: dict[str, Any]) -> Any:
    os.environ["VLLM_MLA_DISABLE"] = "1"  # the CPU's kernels for latent attention take only DeepSeek's real sizes
    return LLM(job["folder"], kv_cache_memory_bytes=2**27, max_num_seqs=4, **OPTIONS | job["options"])


def serve(job: dict[str, Any], rank: int) -> dict[str, Any]:
    """Score each row of tokens, and continue the prompt greedily."""
    engine = start(job)
    rows = [{"prompt_token_ids": row} for row in job["rows"]]
    scored = engine.generate(rows, SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False))
    greedy = SamplingParams(max_tokens=job["new_tokens"], temperature=0, ignore_eos=True, detokenize=False)
    [generated] = engine.generate([{"prompt_token_ids": job["prompt"]}], greedy)
    engine.llm_engine.engine_core.shutdown()
    log_probs = [
        [found[token].logprob for token, found in zip(row[1:], output.prompt_logprobs[1:], strict=True)]
        for row, output in zip(job["rows"], scored, strict=True)
    ]
    return {"log_probs": log_probs, "generated": list(generated.outputs[0].token_ids)}


def draft(job: dict[str, Any], rank: int) -> dict[str, Any]:
    """Record the draft's logits after each row. The model is made to choose the row's last token."""
    engine, recorded = start(job), list[torch.Tensor]()
    [model] = engine.collective_rpc(lambda worker: worker.model_runner.get_draft_model())
    compute_logits = model.compute_logits

    def recording(*arguments: Any) -> torch.Tensor:
        recorded.append(compute_logits(*arguments))
        return recorded[-1]

    model.compute_logits = recording
    outputs = []
    for *prompt, last in job["rows"]:
        recorded.clear()
        forced = SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=[last], detokenize=False)
        engine.generate([{"prompt_token_ids": prompt}], forced)
        outputs.append(recorded[0][0].tolist())
    return {"outputs": outputs}


def pool(job: dict[str, Any], rank: int) -> dict[str, Any]:
    """Embed each text, or score each pair of texts."""
    engine, inputs = start(job), job["inputs"]
    if isinstance(inputs[0], str):
        return {"outputs": [result.outputs.embedding for result in engine.embed(inputs)]}
    scored = engine.score(*map(list, zip(*inputs, strict=True)))
    return {"outputs": [result.outputs.score for result in scored]}


def load(job: dict[str, Any], rank: int) -> dict[str, Any]:
    """Load one rank from the whole checkpoint and from the shards, and list the tensors that differ."""
    size = job["ranks"]
    config = EngineArgs(job["folder"], tensor_parallel_size=size, **OPTIONS, **job["options"]).create_engine_config()
    os.environ["VLLM_DIST_IDENT"] = f"check-{os.getppid()}-{zlib.crc32(job['stem'].encode())}"  # names shared memory
    states = []
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        distributed.init_distributed_environment(size, rank, f"file://{job['stem']}.store", rank, "gloo")
        distributed.initialize_model_parallel(size)
        for load_format, folder in {"auto": job["folder"], "sharded_state": job["shards"]}.items():
            if folder is not None:
                config.model_config.model = folder
                config.compilation_config.static_forward_context.clear()  # it refuses a layer's name twice
                model = initialize_model(config)
                for parameter in model.parameters():
                    if parameter.ndim > 1:
                        parameter.data.zero_()  # so that a weight that no loader fills is found
                get_model_loader(LoadConfig(load_format=load_format)).load_weights(model, config.model_config)
                states.append(ShardedStateLoader._filter_subtensors(model.state_dict()))
    whole, sharded = states[0], states[-1]
    return {
        "differing": [key for key in whole if describe(whole[key]) != describe(sharded[key])],
        "unfilled": [key for key in whole if key.endswith("weight") and not whole[key].any()],
        "tensors": {key: describe(tensor) for key, tensor in whole.items()},
    }


def describe(tensor: torch.Tensor) -> list[Any]:
    """Its shape, and a checksum unless it is a single value. Those are placeholders for the FP8 cache's scales."""
    return [list(tensor.shape), zlib.crc32(tensor.float().numpy().tobytes()) if tensor.numel() > 1 else 0]


ACTIONS = {action.__name__: action for action in (serve, draft, pool, load)}


def run(action: Callable[[dict[str, Any], int], dict[str, Any]], job: dict[str, Any], rank: int) -> None:
    with Path(f"{job['stem']}.{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        try:
            result = action(job, rank)
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
    Path(f"{job['stem']}.{rank}.json").write_text(json.dumps(result | {"version": vllm.__version__}))


def preload(job: dict[str, Any]) -> None:
    """Import the model before forking. Otherwise vLLM starts a Python for that, which takes longer than the job."""
    get_quantization_config("compressed-tensors")
    [name] = json.loads(Path(job["folder"], "config.json").read_text())["architectures"]
    drafts = DRAFTS if job.get("action") == "draft" else ()
    for architecture in (name, "TransformersForCausalLM", "TransformersMoEForCausalLM", *drafts):
        with contextlib.suppress(KeyError, ImportError):  # the job reports it
            ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


def main() -> None:
    context = multiprocessing.get_context("fork")
    for job in json.loads(Path(sys.argv[1]).read_text()):
        preload(job)
        action = ACTIONS[job.get("action", "serve")]
        processes = [context.Process(target=run, args=(action, job, rank)) for rank in range(job.get("ranks", 1))]
        for process in processes:
            process.start()
        for process in processes:
            process.join(timeout=900)
            process.kill()


if __name__ == "__main__":
    main()
