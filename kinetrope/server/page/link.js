// The WebSocket: coming back after a drop, requests and their answers, and files in parts.

const FAREWELL = 4000;
const SILENCE = 5000; // ms; the server speaks four times a second
const FRAME_HEADER = 10;

export class Link {
  #socket = null;
  #watchdog;
  #request = null;
  #refusals = 0; // attempts in a row on which the page was there, but no WebSocket

  // `events` has onStatus, onFrame, onDrop, onFarewell, onError and onProgress.
  constructor(events) {
    this.events = events;
  }

  connect() {
    const address = new URL(`socket?player=${sessionStorage.getItem(location.pathname) ?? ""}`, location.href);
    address.protocol = address.protocol.replace("http", "ws");
    this.#socket = Object.assign(new WebSocket(address), {
      binaryType: "arraybuffer",
      onmessage: ({ data }) => this.#receive(data),
      onclose: ({ code, reason }) => this.drop(code === FAREWELL ? reason : null),
      onopen: () => (this.#refusals = 0),
    });
    this.#listen();
  }

  // Without a farewell from the server, it connects again.
  drop(farewell = null) {
    if (!this.#socket) return;
    clearTimeout(this.#watchdog);
    Object.assign(this.#socket, { onmessage: null, onclose: null }).close();
    this.#socket = null;
    this.#request?.reject(new Error("the connection was lost"));
    if (farewell !== null) return this.#end(farewell);
    this.events.onDrop();
    setTimeout(() => this.#retry(), 1000);
  }

  // A browser does not say why a WebSocket was refused, so the page itself is asked for.
  async #retry() {
    const options = { method: "HEAD", cache: "no-store", signal: AbortSignal.timeout(SILENCE) };
    const answer = await fetch(location.href, options).catch(() => null);
    this.#refusals = answer?.ok ? this.#refusals + 1 : 0;
    if (answer?.status === 403) this.#end("This link is out of date. Open the one that the server printed last.");
    else if (this.#refusals > 3) this.#end("The server takes no WebSocket. A proxy must pass those on, with their Host header.");
    else this.connect();
  }

  #end(reason) {
    sessionStorage.removeItem(location.pathname);
    this.events.onFarewell(reason);
  }

  send(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(message));
  }

  // Uploads `file` when the server asks for it. Resolves to a Blob of whatever the server sends back.
  request(message, file) {
    return new Promise((resolve, reject) => {
      this.#request = { resolve, reject, file, parts: [], size: 0, received: 0 };
      this.send(message);
    }).finally(() => (this.#request = null));
  }

  #listen() {
    clearTimeout(this.#watchdog);
    this.#watchdog = setTimeout(() => this.drop(), SILENCE);
  }

  #receive(data) {
    this.#listen();
    const request = this.#request;
    if (typeof data !== "string") {
      const header = new DataView(data);
      if (header.getUint8(0) === 0) {
        const [index, step, serial] = [header.getUint8(1), header.getUint32(2, true), header.getUint32(6, true)];
        return this.events.onFrame({ index, step, serial, data: new Uint8Array(data, FRAME_HEADER) });
      }
      request.parts.push(new Blob([new Uint8Array(data, 1)])); // which the browser may keep on disk
      return this.events.onProgress((request.received += data.byteLength - 1) / request.size);
    }
    const message = JSON.parse(data);
    if (message.type === "status") {
      sessionStorage.setItem(location.pathname, message.player);
      this.events.onStatus(message);
    } else if (message.type === "send") {
      // A file that can no longer be read leaves the server waiting for its rest, so the connection starts anew.
      this.#upload(request, message.chunk).catch((error) => (request.reject(error), this.drop()));
    } else if (message.type === "file") request.size = message.size;
    else if (message.type === "done") request?.resolve(new Blob(request.parts));
    else if (request) request.reject(new Error(message.message));
    else this.events.onError(message.message);
  }

  async #upload(request, chunk) {
    const [socket, file] = [this.#socket, request.file];
    for (let start = 0; start < file.size && this.#request === request; start += chunk) {
      socket.send(await file.slice(start, start + chunk).arrayBuffer());
      this.events.onProgress(start / file.size);
      while (socket.bufferedAmount > 16 * chunk && socket === this.#socket) await new Promise((go) => setTimeout(go, 4));
    }
  }
}
