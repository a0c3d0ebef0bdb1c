"""`demo`: run the whole workflow on synthetic scans."""

import logging
from pathlib import Path

from siteadapt.adaptation.evaluation.results import Evaluation
from siteadapt.commands.adapt import adapt
from siteadapt.commands.demo_data import generate_sites
from siteadapt.commands.embed import embed
from siteadapt.commands.evaluate import evaluate
from siteadapt.commands.predict import predict
from siteadapt.commands.train_source import train_source
from siteadapt.planner.runtime.errors import Problem, collect_problems, raise_problems
from siteadapt.planner.runtime.workspace import lock_output_directory

log = logging.getLogger(__name__)

_BUDGET_MINUTES = 1.1  # for training, and again for adaptation
_TRAINING_CASE_COUNT = 12  # per site
_HELD_OUT_CASE_COUNT = 6


def demo(out: str | Path, *, steps: int | None = None, device: str = "auto") -> Evaluation:
    """Train at one synthetic site, adapt to two others, and score both models on unseen scans."""
    out = Path(out)
    minutes = None if steps else _BUDGET_MINUTES
    problems: list[Problem] = []
    with lock_output_directory(out, "demo", {"--steps": steps}), collect_problems(problems):
        log.info("1/5 Generating synthetic scans of three sites. None of them shows a person.")
        training, held_out = out / "synthetic-training", out / "synthetic-held-out"
        if not (out / "source").exists():
            generate_sites(training, case_count=_TRAINING_CASE_COUNT, seed=0)
            generate_sites(held_out, case_count=_HELD_OUT_CASE_COUNT, seed=1)
        source, *targets = sorted(training.iterdir())

        log.info("2/5 Training on the labelled scans of %s.", source.name)
        source_model = train_source(
            source, out / "source", minutes=minutes, steps=steps, device=device
        )

        log.info("3/5 Adapting to the other two sites, without their labels.")
        adapted_model = adapt(
            source_model,
            training,
            out / "adapted",
            source=source,
            sites=[target.name for target in targets],
            minutes=minutes,
            steps=steps,
            device=device,
        )

        log.info("4/5 Predicting and scoring scans that neither model has seen.")
        predict(adapted_model, held_out, out / "masks", device=device)
        evaluation = evaluate(
            [source_model, adapted_model], held_out, out / "evaluation", device=device
        )

        log.info("5/5 Embedding the models' features.")
        embed([source_model, adapted_model], held_out, out / "embedding", device=device)
    raise_problems(problems)  # the partial result of one stage is not a result of the demo
    return evaluation
