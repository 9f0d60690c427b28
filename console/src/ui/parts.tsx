import type { ComponentChildren, JSX } from "preact";
import { useEffect, useId, useState } from "preact/hooks";
import { Link } from "wouter-preact";
import { ago, duration, moment, now, visible } from "../format";

export type Tone = "good" | "warn" | "bad" | "info" | "plain";
type Children = { children?: ComponentChildren };

export function useTitle(title: string) {
  useEffect(() => void (document.title = `${title} · e2b-compat`), [title]);
}

type HeaderProps = Children & {
  title: string;
  about?: ComponentChildren;
  badge?: ComponentChildren;
  back?: [text: string, href: string];
};

export function Header({ title, about, badge, back, children }: HeaderProps) {
  useTitle(title);
  return (
    <div class="header">
      <div>
        {back && (
          <Link class="back" href={back[1]}>
            ← {back[0]}
          </Link>
        )}
        <div class="row">
          <h1>{title}</h1>
          {badge}
        </div>
        {about && <p class="muted">{about}</p>}
      </div>
      <div class="row">{children}</div>
    </div>
  );
}

export function Section(props: Children & { title: string; tools?: ComponentChildren }) {
  return (
    <section aria-label={props.title}>
      <div class="toolbar">
        <h2>{props.title}</h2>
        <div class="row">{props.tools}</div>
      </div>
      {props.children}
    </section>
  );
}

export const Badge = ({ tone, children }: Children & { tone: Tone }) => (
  <span class={`badge ${tone}`}>{children}</span>
);

export const Notice = ({ tone, children }: Children & { tone: Tone }) => (
  <div class={`notice ${tone}`} role={tone === "bad" ? "alert" : "status"}>
    {children}
  </div>
);

export const Empty = ({ title, children }: Children & { title: string }) => (
  <div class="empty">
    <h2>{title}</h2>
    <div class="muted">{children}</div>
  </div>
);

export const None = () => <span class="muted">–</span>;

export function Facts({ of }: { of: Record<string, ComponentChildren> }) {
  return (
    <dl class="facts card">
      {Object.entries(of)
        .filter(([, value]) => value != null && value !== false && value !== "")
        .map(([name, value]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
    </dl>
  );
}

export function Meter({ part, children }: Children & { part: number }) {
  return (
    <span class="meter">
      {children}
      <span class={`bar ${part >= 0.9 ? "full" : ""}`} aria-hidden>
        <i style={{ width: `${Math.min(100, 100 * (part || 0))}%` }} />
      </span>
    </span>
  );
}

export function Chips({ of, most = Infinity }: { of: string[]; most?: number }) {
  if (!of.length) return <None />;
  return (
    <span class="chips">
      {of.slice(0, most).map((each) => (
        <bdi key={each} title={each}>
          {visible(each)}
        </bdi>
      ))}
      {of.length > most && <span class="muted">+{of.length - most}</span>}
    </span>
  );
}

function useTicks(everyMs: number) {
  const [, setTick] = useState(0);
  useEffect(() => {
    const timer = setInterval(() => document.hidden || setTick(Date.now()), everyMs);
    return () => clearInterval(timer);
  }, [everyMs]);
}

export function Ago({ time }: { time?: string | null }) {
  useTicks(20_000);
  if (!time) return <None />;
  return (
    <time dateTime={time} title={moment(time)}>
      {ago(time)}
    </time>
  );
}

export function Countdown({ to }: { to: string }) {
  useTicks(1000);
  return (
    <time dateTime={to} title={moment(to)}>
      {duration(Date.parse(to) - now())}
    </time>
  );
}

type Labelled = { label: string; hint?: ComponentChildren };

function Labelling(props: Labelled & { input: (names: object) => ComponentChildren }) {
  const id = useId();
  return (
    <div class="field">
      <label for={id}>{props.label}</label>
      {props.input({ id, "aria-describedby": `${id}-hint`, autocomplete: "off" })}
      <small id={`${id}-hint`}>{props.hint}</small>
    </div>
  );
}

type Of<Tag extends keyof JSX.IntrinsicElements> = Labelled & JSX.IntrinsicElements[Tag];

export const Field = ({ label, hint, ...rest }: Of<"input">) => (
  <Labelling {...{ label, hint }} input={(it) => <input spellcheck={false} {...it} {...rest} />} />
);

export const TextField = ({ label, hint, ...rest }: Of<"textarea">) => (
  <Labelling
    {...{ label, hint }}
    input={(it) => <textarea rows={3} spellcheck={false} {...it} {...rest} />}
  />
);

export const SelectField = ({ label, hint, ...rest }: Of<"select">) => (
  <Labelling {...{ label, hint }} input={(it) => <select {...it} {...rest} />} />
);

export const Check = ({ label, ...rest }: Of<"input">) => (
  <label class="check">
    <input type="checkbox" {...rest} /> {label}
  </label>
);
