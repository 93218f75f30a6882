"""Arguments for a short, quiet run of a trainer on the CPU, and what it logs."""

import transformers


def arguments(out, kind=transformers.TrainingArguments, **options):
    usual = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "learning_rate": 1e-3,
        "logging_steps": 1,
    }
    return kind(
        str(out), use_cpu=True, report_to=[], disable_tqdm=True, **{**usual, "save_strategy": "no", **options}
    )


def logged(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
