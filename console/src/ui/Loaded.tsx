import type { ComponentChildren } from "preact";
import { Failure } from "../api";
import { sentence } from "../format";
import type { Loading } from "../queries";
import { Notice } from "./parts";

type Props<T> = { from: Loading<T>; children: (data: T) => ComponentChildren };

/** Shows that something loads or has failed. What was loaded earlier stays through an outage. */
export function Loaded<T>({ from: { data, error, refetch }, children }: Props<T>) {
  const status = error instanceof Failure ? error.status : 0;
  if (data !== undefined && ![403, 404].includes(status)) {
    return (
      <>
        {status > 0 && <Notice tone="warn">This is out of date. {sentence(error)}</Notice>}
        {children(data)}
      </>
    );
  }
  if (!error) {
    return (
      <div class="loading" role="status" aria-label="Loading">
        <i />
        <i />
        <i />
      </div>
    );
  }
  return (
    <div class="empty" role="alert">
      <h2>{status === 404 ? "Not found" : "This could not be loaded"}</h2>
      <p>{sentence(error)}</p>
      <button onClick={() => refetch()}>Try again</button>
    </div>
  );
}
