// The keyboard and the mouse, while the player has taken them. Keys go by their place, so W is W on any layout.

const NAMED = /^(?:Key|Digit)(\w)$|^(Shift|Control|Alt)(?:Left|Right)$|^(Space|Tab|Enter|Backspace|CapsLock|F[1-9]|F10)$/;
const MOUSE_BUTTONS = ["mouse_left", "mouse_middle", "mouse_right"];
const LOOKS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const A_PIXEL = 0.005; // so that a brisk turn is the 0.1 to 0.4 a step of Overworld's own examples
const ARROW_PIXELS = 10; // in each tick
const TICK = 16; // ms
const MAX_MOUSE = 100;

export class Controller {
  sensitivity = 1;
  isTaken = false;
  #held = new Map(); // the name for each key or button, since both Shifts have one
  #looks = new Set();
  #moved = [0, 0];
  #scroll = 0;

  // `onControl` takes a control, and whether its keys have changed.
  constructor(canvas, { onControl, onTaken, mayTake }) {
    Object.assign(this, { canvas, onControl, onTaken, mayTake });
    canvas.addEventListener("click", () => this.take());
    canvas.addEventListener("keydown", (event) => this.#keyDown(event));
    canvas.addEventListener("keyup", ({ code }) => (this.#looks.delete(code), this.#hold(code, null)));
    canvas.addEventListener("mousedown", ({ button }) => this.#hold(button, MOUSE_BUTTONS[button]));
    canvas.addEventListener("mousemove", (event) => this.#move(event.movementX, event.movementY));
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    canvas.addEventListener("contextmenu", (event) => this.isTaken && event.preventDefault());
    canvas.addEventListener("blur", () => this.letGo());
    addEventListener("mouseup", ({ button }) => this.#hold(button, null));
    addEventListener("blur", () => this.letGo());
    document.addEventListener("pointerlockchange", () => document.pointerLockElement || this.letGo());
    // Crouching and walking is Ctrl-W, which a page cannot keep from closing its tab.
    addEventListener("beforeunload", (event) => [...this.#held.values()].includes("Control") && event.preventDefault());
    setInterval(() => this.#tick(), TICK);
  }

  take() {
    if (this.isTaken || !this.mayTake()) return;
    this.canvas.focus();
    this.canvas.requestPointerLock?.()?.catch(() => {}); // refused just after Esc, and the keys work without it
    this.onTaken((this.isTaken = true));
  }

  letGo() {
    if (!this.isTaken) return;
    this.#held.clear();
    this.#looks.clear();
    this.#send(true);
    this.onTaken((this.isTaken = false));
    document.exitPointerLock?.();
  }

  #keyDown(event) {
    if (!this.isTaken) return event.key === "Enter" && this.take();
    // A Mac reports no release of a key while Command is held.
    if (event.key === "Escape" || event.metaKey) return this.letGo();
    const name = NAMED.exec(event.code)?.slice(1).find(Boolean);
    if (name || event.code in LOOKS) event.preventDefault();
    if (event.repeat) this.#send(false); // a key that is held down is no idle player's
    else if (event.code in LOOKS) this.#looks.add(event.code);
    else this.#hold(event.code, name);
  }

  #hold(source, name) {
    if (!this.isTaken || !(name || this.#held.has(source))) return;
    if (name) this.#held.set(source, name);
    else this.#held.delete(source);
    this.#send(true);
  }

  #move(x, y) {
    if (this.isTaken) this.#moved = [this.#moved[0] + x, this.#moved[1] + y];
  }

  #wheel(event) {
    if (!this.isTaken) return;
    event.preventDefault();
    this.#scroll = -Math.sign(event.deltaY) || 0;
  }

  #tick() {
    for (const code of this.#looks) this.#move(...LOOKS[code].map((sign) => sign * ARROW_PIXELS));
    if (this.#moved.some(Boolean) || this.#scroll) this.#send(false);
  }

  #send(keysChanged) {
    const mouse = this.#moved.map((pixels) => Math.max(-MAX_MOUSE, Math.min(pixels * A_PIXEL * this.sensitivity, MAX_MOUSE)));
    this.onControl({ button: [...this.#held.values()], mouse, scroll_wheel: this.#scroll }, keysChanged);
    [this.#moved, this.#scroll] = [[0, 0], 0];
  }
}
