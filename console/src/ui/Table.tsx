import type { ComponentChildren } from "preact";

type Props<T> = {
  label: string;
  rows: T[];
  keyOf: (row: T) => string | number;
  /** By heading. A column that is `false` is left out, and "Actions" holds buttons. */
  columns: Record<string, ((row: T) => ComponentChildren) | false>;
  empty: ComponentChildren;
};

export function Table<T>({ label, rows, keyOf, columns, empty }: Props<T>) {
  if (!rows.length) return <>{empty}</>;
  const shown = Object.entries(columns).flatMap(([name, cell]) => (cell ? [{ name, cell }] : []));
  return (
    <div class="card table">
      <table aria-label={label}>
        <thead>
          <tr>
            {shown.map(({ name }) => (
              <th key={name} scope="col">
                <span class={name === "Actions" ? "unseen" : ""}>{name}</span>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr key={keyOf(row)}>
              {shown.map(({ name, cell }) => (
                <td key={name} data-name={name}>
                  <div>{cell(row)}</div>
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}
