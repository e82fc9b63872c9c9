"""Lists the experiments."""

from kireji.experiments import REGISTRY

OPTIONS = ()


def main() -> None:
    width = max(map(len, REGISTRY))
    for name, function in REGISTRY.items():
        print(f"{name:{width}}  {(function.__doc__ or '').splitlines()[0]}")
