"""The program of a guard pod, which holds up a drain by not ending when it is evicted.

It ends when its node removes the pod, or when the chart is uninstalled. While the node is
restarting, or the API server is down, it goes on waiting.
"""

import asyncio
import contextlib
import os
import signal

from e2b_compat.cluster.kubernetes_api import Api, ApiError

_IDLE_S, _POLL_S = 60.0, 1.0
# Its token ends with its pod or its account. An API server that is starting can also refuse.
_REFUSALS = 5


async def stand(name: str, uid: str, told_to_stop: asyncio.Event) -> None:
    refusals = 0
    with contextlib.closing(Api()) as api:
        while refusals < _REFUSALS:
            stopping = told_to_stop.is_set()
            try:
                pod = await api.find(f"pods/{name}")
            except ApiError as error:
                refusals = refusals + 1 if error.status in (401, 403) else 0
            else:
                refusals = 0
                if pod is None or pod["metadata"]["uid"] != uid:
                    return
                if "deletionTimestamp" in pod["metadata"]:
                    told_to_stop.set()  # A signal that came before the handler was lost.
                elif stopping:
                    return  # This is no eviction: the machine is shutting down.
            if told_to_stop.is_set():
                await asyncio.sleep(_POLL_S)
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(told_to_stop.wait(), _IDLE_S)


async def _main() -> None:
    told_to_stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_stop.set)
    await stand(os.environ["POD_NAME"], os.environ["POD_UID"], told_to_stop)


if __name__ == "__main__":
    asyncio.run(_main())
