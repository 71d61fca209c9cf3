"""Quick runs for the tests of labels and estimates."""

import numpy as np

import tipray


def make_calibrated_logits(row_count, seed=0, class_count=4, logit_scale=3):
    """Logits, and labels that follow their probabilities."""
    rng = np.random.default_rng(seed)
    logits = logit_scale * rng.standard_normal((row_count, class_count), np.float32)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def score_with_gini(logits, out=None, *, overwrite=False, keep_labels=False, **outputs):
    pool = tipray.Outputs(logits, **outputs)
    return tipray.score(pool, method="gini", out=out, overwrite=overwrite, keep_labels=keep_labels)


def select_and_label(run, truth, budget, **options):
    ids = run.select(budget, **options)
    run.add_labels(ids, truth[ids])
    return ids


def run_labelling_loop(root, pool_name, pool_labels):
    """Fit on train.npz, score twice, select and label, all under `root`. Return the stored run."""
    tipray.fit(f"{root}/train.npz", correct_clusters=2, error_clusters=2, out=f"{root}/monitor")
    for method, overwrite in (("gini", False), ("deepfpc", True)):
        options = {"method": method, "out": f"{root}/run", "overwrite": overwrite}
        tipray.score(f"{root}/{pool_name}", f"{root}/monitor", **options)
    run = tipray.Run.open(f"{root}/run")
    select_and_label(run, pool_labels, 40, goal="random", out=f"{root}/batch.csv")
    return tipray.Run.open(f"{root}/run")
