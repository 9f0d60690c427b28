import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import { checkSession } from "../queries";

export type Status = { state: "connecting" | "open" | "ended"; reason?: string };

// The server's codes for a close. After any other, the shell may still be there.
const [EXITED, SIGNED_OUT, REFUSED] = [4000, 4001, 4003];
const RETRY_MS = 2000;
const REPORT_BYTES = 64 * 1024;

// xterm.js makes <style> elements and style attributes, which the page's policy forbids. This gives
// the former the nonce, and sets the latter through the DOM's own interface. Preact is unaffected.
const nonce = document.querySelector<HTMLScriptElement>("script[nonce]")!.nonce;
const createElement = document.createElement.bind(document);
document.createElement = (name: string) => {
  const element = createElement(name);
  if (name === "style") element.nonce = nonce;
  if (name === "span") element.setAttribute = setAttribute;
  return element;
};
function setAttribute(this: HTMLElement, name: string, value: string) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
}

/** A terminal on the page, joined to one shell. It connects again after an interruption. */
export class Shell {
  private terminal: Terminal;
  private sizes: ResizeObserver;
  private socket?: WebSocket;
  private retries: number;
  private isWanted = true;
  private isRunning = true;

  constructor(
    element: HTMLElement,
    private path: string,
    private report: (status: Status) => void,
  ) {
    const { backgroundColor, color, fontFamily } = getComputedStyle(element);
    const terminal = (this.terminal = new Terminal({
      fontFamily,
      fontSize: 13,
      lineHeight: 1.2,
      scrollback: 5000,
      theme: { background: backgroundColor, foreground: color },
      linkHandler: { activate() {} }, // A guest could give any link the text of another.
    }));
    const fit = new FitAddon();
    terminal.loadAddon(fit);
    terminal.open(element);
    terminal.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));
    terminal.onData((text) => this.send(new TextEncoder().encode(text)));
    terminal.onBinary((text) => this.send(Uint8Array.from(text, (each) => each.charCodeAt(0))));
    terminal.onResize(() => this.send(JSON.stringify({ size: this.size })));
    this.sizes = new ResizeObserver(() => element.clientWidth && fit.fit());
    this.sizes.observe(element);
    fit.fit();
    this.connect();
    this.retries = setInterval(() => document.hidden || this.connect(), RETRY_MS);
  }

  focus() {
    this.terminal.focus();
  }

  setRunning(isRunning: boolean) {
    this.isRunning = isRunning;
    this.connect();
  }

  close() {
    this.isWanted = false;
    this.report = () => {};
    clearInterval(this.retries);
    this.sizes.disconnect();
    this.socket?.close();
    this.terminal.dispose();
  }

  private get size() {
    return { cols: Math.min(this.terminal.cols, 1000), rows: Math.min(this.terminal.rows, 1000) };
  }

  private send(message: Uint8Array | string) {
    if (this.socket?.readyState === WebSocket.OPEN) this.socket.send(message);
  }

  private connect() {
    if (this.socket || !this.isWanted || !this.isRunning) return;
    const { cols, rows } = this.size;
    const socket = new WebSocket(
      `wss://${location.host}/api${this.path}&cols=${cols}&rows=${rows}`,
    );
    let shown = 0;
    this.socket = socket;
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.send(JSON.stringify({ size: this.size }));
    socket.onmessage = ({ data }: MessageEvent<ArrayBuffer | string>) => {
      if (typeof data === "string") return this.report({ state: "open" });
      this.terminal.write(new Uint8Array(data), () => {
        if ((shown += data.byteLength) < REPORT_BYTES) return;
        this.send(JSON.stringify({ shown }));
        shown = 0;
      });
    };
    socket.onclose = ({ code, reason }) => {
      this.socket = undefined;
      if (code === SIGNED_OUT) checkSession();
      if ([EXITED, SIGNED_OUT, REFUSED].includes(code)) this.isWanted = false;
      this.report({ state: this.isWanted ? "connecting" : "ended", reason });
    };
  }
}
