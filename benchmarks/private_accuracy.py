"""Accuracy under differential privacy."""

from in_process import arguments, measure

STUDY = {
    "method": "fedmap",
    "rounds": 10,
    "partition.clients": 2,
    "partition.max_train_images": 400,
    "partition.max_evaluation_images": 100,
}
CASES = {
    "plain": {},
    "epsilon-8": {"privacy.epsilon": 8},
    "epsilon-1": {"privacy.epsilon": 1},
}

if __name__ == "__main__":
    given = arguments(__doc__, CASES)
    for case in given.cases:
        measure(case, given, STUDY | CASES[case])
