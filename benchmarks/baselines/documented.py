"""The pattern in Ray's guide to tuning Ray Train: a Tune function that starts a TorchTrainer."""

import tempfile
from pathlib import Path


def search(prepared, trials, storage):
    """Runs on the Ray that the caller has started. The epochs are the product's own loop's."""
    import ray.train
    from ray import tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    job = prepared.job(prepared.trial_records(prepared.starts[0], "0")[0], storage, {}, 0)
    rates, epochs = prepared.space.searched["lr"], prepared.reference.epochs

    def train(config):
        import torch

        from selfreg_ray.methods.workers import Workers
        from selfreg_ray.training.loop import Loop

        job.record.settings["lr"] = config["lr"]
        for report in Loop(job, Workers(torch.device("cpu"))):
            with tempfile.TemporaryDirectory() as folder:
                for name, content in report.files.items():
                    Path(folder, Path(name).name).write_bytes(content)
                ray.train.report(report.epoch.metrics, ray.train.Checkpoint.from_directory(folder))

    def trial(config):
        name = f"train-{tune.get_context().get_trial_id()}"
        TorchTrainer(
            train,
            train_loop_config=config,
            scaling_config=ray.train.ScalingConfig(num_workers=1),
            run_config=ray.train.RunConfig(name, storage, callbacks=[TuneReportCallback()]),
        ).fit()

    results = tune.Tuner(
        # Drivers that held a CPU each would leave none for their workers.
        tune.with_resources(trial, {"memory": 1}),
        param_space={"lr": tune.loguniform(rates.low, rates.high)},
        tune_config=tune.TuneConfig(
            metric=prepared.objectives[0].name,
            mode="max",
            search_alg=OptunaSearch(seed=0),
            scheduler=ASHAScheduler(max_t=epochs + 1, grace_period=epochs + 1),
            num_samples=trials,
            max_concurrent_trials=2,
        ),
        run_config=tune.RunConfig(storage_path=storage, verbose=0),
    ).fit()
    assert not results.errors, results.errors[0]
