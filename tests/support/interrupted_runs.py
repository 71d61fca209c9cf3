"""Start `score` for each (pool, model, out) argument triple, and kill it after two shards.

Run as a script. The libraries are imported once, before the commands are forked.
"""

import itertools
import os
import signal
import sys
import traceback

import tipray
from tipray.pipeline.infer_shard import InferenceTask

SHARDS_BEFORE_KILL = 2


def score_until_killed(pool, model, out):
    run_job, counter = InferenceTask.__call__, itertools.count()

    def run_job_or_die(task, job):
        if next(counter) == SHARDS_BEFORE_KILL:
            os.kill(os.getpid(), signal.SIGKILL)
        return run_job(task, job)

    InferenceTask.__call__ = run_job_or_die
    tipray.score(
        pool, model=model, method="gini", out=out, compute=tipray.Compute(actors=1, gpus=0)
    )


if __name__ == "__main__":
    for arguments in itertools.batched(sys.argv[1:], 3, strict=True):
        if not (pid := os.fork()):
            try:
                score_until_killed(*arguments)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
