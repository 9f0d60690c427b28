"""Services of E2B's own platform, which e2b-compat refuses."""

from e2b_compat.check.trial import Trial, expect, sdk


def mcp(trial: Trial) -> None:
    expect("a token", bool(trial.sandbox(mcp={"duckduckgo": {}}).get_mcp_token()))


def volumes(trial: Trial) -> None:
    volumes = sdk("Volume")
    volume = volumes.create(trial.name)
    trial.callback(volumes.destroy, volume.volume_id)
    trial.sandbox(volume_mounts={"/mnt/volume": volume}).files.write("/mnt/volume/file", "text")
    expect("the file", volume.read_file("/file"), "text")


def workload_identity(trial: Trial) -> None:
    tokens = {"check": {"audience": "example.com", "token_type": "JWT-SVID"}}
    expect("is_running", trial.sandbox(iam={"tokens": tokens}).is_running())
