import { useSession } from "../session";
import { useParameter } from "./parameters";

/** Lets the operator choose a team, or with `all`, every team. */
export function TeamPicker({ all = false }: { all?: boolean }) {
  const { operator, teams } = useSession();
  const [team, setTeam] = useParameter("team");
  if (!operator) return null;
  return (
    <select
      aria-label="Team"
      value={team || (all ? "" : "default")}
      onChange={(event) => setTeam(event.currentTarget.value)}
    >
      {all && <option value="">All teams</option>}
      {teams.map((name) => (
        <option key={name} value={name}>
          Team {name}
        </option>
      ))}
    </select>
  );
}
