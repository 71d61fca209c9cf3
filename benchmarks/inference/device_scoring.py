"""`auto` on logits in the memory of a GPU, against the same logits on the host."""

import os

import torch

import tipray
from benchmarks.support.synthetic_data import make_synthetic_logits
from benchmarks.support.timing import measure_min_seconds, time_call

BLOCK_ROW_COUNT = 64_000


def compare_devices(*, row_count: int = 1_280_000, class_count: int = 1000) -> None:
    """Print the seconds of ``score(...).ranking()`` on synthetic logits, on a GPU and on all cores.

    Parameters
    ----------
    row_count, class_count
        The shape of the pool.
    """
    logits, labels = make_synthetic_logits(10 * class_count, class_count)
    monitor = tipray.fit(validation=tipray.Outputs(logits, labels=labels))
    block = torch.from_numpy(make_synthetic_logits(BLOCK_ROW_COUNT, class_count, seed=1)[0]).cuda()
    on_device = block[torch.arange(row_count) % BLOCK_ROW_COUNT]
    on_device += 0.3 * torch.randn_like(on_device)  # so that no two rows are copies
    seconds = {}
    for name, pool in {"GPU": on_device, "CPU": on_device.cpu().numpy()}.items():

        def rank_pool(pool=pool):
            return tipray.score(tipray.Outputs(pool), monitor).ranking()

        first_seconds = time_call(rank_pool)[1]
        seconds[name] = measure_min_seconds(rank_pool, 2)
        print(f"{name}: {seconds[name]:.2f} s; the first call {first_seconds:.2f} s", flush=True)
    print(
        f"{torch.cuda.get_device_name()} against {os.process_cpu_count()} cores: "
        f"{seconds['CPU'] / seconds['GPU']:.1f}x"
    )
