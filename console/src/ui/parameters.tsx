import { Link, useLocation, useSearchParams } from "wouter-preact";
import { url } from "../api";

export const CURSOR = "after";
type Changes = Record<string, string>;

/** Return a function that makes this view's URL with some parameters changed, on its first page. */
export function useHere(): (changes: Changes) => string {
  const [path] = useLocation();
  const [parameters] = useSearchParams();
  return (changes) => url(path, { ...Object.fromEntries(parameters), [CURSOR]: "", ...changes });
}

export function useParameter(name: string): [string, (value: string) => void] {
  const [parameters] = useSearchParams();
  const [, go] = useLocation();
  const here = useHere();
  return [parameters.get(name) ?? "", (value) => go(here({ [name]: value }))];
}

/** A row of links that each set one parameter. */
export function Choices(props: { name: string; label: string; value: string; of: Changes }) {
  const here = useHere();
  return (
    <nav class="choices" aria-label={props.label}>
      {Object.entries(props.of).map(([value, text]) => (
        <Link key={value} href={here({ [props.name]: value })} aria-current={value === props.value}>
          {text}
        </Link>
      ))}
    </nav>
  );
}

export function Pager({ next, more = "Older" }: { next: string | null; more?: string }) {
  const [after] = useParameter(CURSOR);
  const here = useHere();
  if (!after && !next) return null;
  return (
    <nav class="pager" aria-label="Pages" onClick={() => scrollTo(0, 0)}>
      {after && (
        <Link class="button" href={here({})}>
          Newest
        </Link>
      )}
      {next && (
        <Link class="button" href={here({ [CURSOR]: next })}>
          {more}
        </Link>
      )}
    </nav>
  );
}
