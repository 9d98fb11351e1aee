"""Shared benchmark jobs. The libffm and xLearn jobs also run ffmcli's drop-in commands."""

from benchmarks.measure import FFMCLI, LIBFFM, XLEARN, Job

XLEARN_MODELS = {"lr": 0, "fm": 1, "ffm": 2}


def build_ffmcli_train_job(
    options: str, data: str = "train.ffm", test_file: str = "valid.ffm"
) -> Job:
    return Job(
        f"ffmcli train {data} model -s $THREADS {options}",
        score_command=f"ffmcli predict {test_file} model out",
        labels=f"{test_file.split('.')[0]}.ffm",
    )


def build_ffm_train_job(options: str, tool: str = FFMCLI, test_file: str = "valid.ffm") -> Job:
    return Job(
        f"ffm-train {options} -s $THREADS -p valid.ffm train.ffm model",
        score_command=f"ffm-predict {test_file} model out",
        labels=test_file,
        tool=tool,
    )


def build_xlearn_train_job(
    model: str,
    options: str,
    tool: str = FFMCLI,
    test_file: str = "valid.ffm",
    regression: bool = False,
) -> Job:
    solver = XLEARN_MODELS[model] + 3 * regression
    output_option = "" if regression else "--sigmoid"
    return Job(
        f"xlearn_train train.ffm -s {solver} {options} -nthread $THREADS -m model -l ./.xlearn",
        score_command=f"xlearn_predict {test_file} model -o out -l ./.xlearn {output_option}",
        labels=test_file,
        tool=tool,
    )


def build_reference_jobs(epochs: int, factors: int = 4) -> list[Job]:
    """Return libffm and xLearn jobs that train an FFM for `epochs` epochs and validate each."""
    return [
        build_ffm_train_job(f"-t {epochs} -k {factors}", LIBFFM),
        build_xlearn_train_job("ffm", f"-e {epochs} -k {factors} -v valid.ffm --dis-es", XLEARN),
    ]


def build_predict_job(command: str, setup: str, tool: str = FFMCLI) -> Job:
    """Return a job that scores the training rows with `input.model`, which `setup` writes."""
    return Job(command, labels="train.ffm", setup=setup, tool=tool)


FFMCLI_SETUP = "ffmcli train train.ffm input.model -t 1"
LIBFFM_SETUP = "ffm-train -t 1 train.ffm input.model"
XLEARN_SETUP = "xlearn_train train.ffm -s 2 -e 1 -nthread 1 -m input.model -l ./.xlearn"
FFMCLI_PREDICT = "ffmcli predict train.ffm input.model out"


def build_ffm_predict_job(tool: str = FFMCLI) -> Job:
    return build_predict_job("ffm-predict train.ffm input.model out", LIBFFM_SETUP, tool)


def build_xlearn_predict_job(tool: str = FFMCLI) -> Job:
    command = "xlearn_predict train.ffm input.model --sigmoid -o out -nthread $THREADS -l ./.xlearn"
    return build_predict_job(command, XLEARN_SETUP, tool)
