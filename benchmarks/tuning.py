"""Tunes a controller or a recipe with several seeds, and prints what each search's test found.

python benchmarks/tuning.py OUT tank.py:PID env=tank.py:Tank cost_limit=0.001
python benchmarks/tuning.py OUT env=Pendulum-v1 env_steps=20000 trials=10
"""

import argparse
import resource
from pathlib import Path
from statistics import fmean

import treadle
from treadle.runtime.settings import toml_or_text


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the searches, which can be resumed")
    parser.add_argument("words", nargs="+", help="a recipe or a controller, and KEY=VALUE settings")
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    arguments = parser.parse_args()
    target = None
    settings = {"parallel": 1, "resume": True}
    for word in arguments.words:
        key, equals_sign, value = word.partition("=")
        if equals_sign and key.isidentifier():
            settings[key] = toml_or_text(value)
        else:
            target = word

    gains = []
    for seed in arguments.seeds:
        started_at = cpu_seconds()
        study = treadle.tune(target, **settings, seed=seed, out=arguments.out / f"seed-{seed}")
        print(f"Seed {seed}, {cpu_seconds() - started_at:.0f} CPU seconds\n{study.summary()}\n")
        test = study.report.get("test") or study.report["comparison"]
        gains.append(test["gain"]["mean"] if test and test["gain"] else 0.0)
    print(f"Gain on fresh episodes or seeds: mean {fmean(gains):.1f}, worst {min(gains):.1f}")


if __name__ == "__main__":
    main()
