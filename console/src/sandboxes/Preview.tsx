import { useEffect, useMemo, useState } from "preact/hooks";
import { readUpTo, request } from "../api";
import { MIB, bytes } from "../format";
import { useLoaded } from "../queries";
import { Loaded } from "../ui/Loaded";
import { Empty } from "../ui/parts";
import { type Props, guestPath } from "./model";

// Not SVG, which would be a page of the console's origin if it were opened in a tab of its own.
const PICTURE = /\.(png|jpe?g|gif|webp|avif|bmp)$/i;
const MAX_TEXT_BYTES = MIB / 4;
const MAX_PICTURE_BYTES = 16 * MIB;

export function Preview({ sandbox, path }: Props & { path: string }) {
  const route = guestPath(sandbox, "/file", { path });
  const kind = path.match(PICTURE)?.[1]!.toLowerCase().replace("jpg", "jpeg");
  async function load(signal: AbortSignal) {
    const response = await request(route, { signal });
    const { content, isWhole } = await readUpTo(
      response,
      kind ? MAX_PICTURE_BYTES : MAX_TEXT_BYTES,
    );
    const picture = kind && isWhole ? new Blob([content], { type: `image/${kind}` }) : null;
    return { picture, text: kind ? "\0" : await content.text(), isWhole };
  }
  return (
    <Loaded from={useLoaded(route, load, false)}>
      {({ picture, text, isWhole }) => {
        if (picture) return <Picture key={picture} content={picture} />;
        if (text.includes("\0")) return <NoPreview />;
        if (!text) return <Empty title="This file is empty" />;
        return (
          <>
            <pre class="card preview" tabIndex={0} aria-label="Preview">
              {text}
            </pre>
            {!isWhole && <p class="muted">This is only the first {bytes(MAX_TEXT_BYTES)}.</p>}
          </>
        );
      }}
    </Loaded>
  );
}

const NoPreview = () => <Empty title="This file has no preview">Download it to open it.</Empty>;

function Picture({ content }: { content: Blob }) {
  const address = useMemo(() => URL.createObjectURL(content), [content]);
  const [isBroken, setBroken] = useState(false);
  useEffect(() => () => URL.revokeObjectURL(address), [address]);
  if (isBroken) return <NoPreview />;
  return (
    <div class="card preview">
      <img src={address} alt="Preview" onError={() => setBroken(true)} />
    </div>
  );
}
