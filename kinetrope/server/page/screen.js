// Decoding H.264 onto the canvas at the video's own pace, and recording it.

const hex = (byte) => byte.toString(16).padStart(2, "0");

export class Screen {
  interval = 1000 / 60; // ms between frames
  hasPicture = false;
  #decoder = null;
  #waiting = []; // still encoded, since a hardware decoder stalls while its frames are held
  #decoding = [];
  #timer;
  #drawn = []; // when, in the last two seconds
  #recorder = null;

  constructor(canvas, { onDrawn, onFault }) {
    Object.assign(this, { canvas, onDrawn, onFault, context: canvas.getContext("2d", { alpha: false }) });
  }

  // A step's frames come in a burst. What is left of the step before is skipped, so that no delay builds up.
  add(frame) {
    if (frame.index === 0) {
      this.#waiting.splice(0).forEach((late) => this.#decode(late));
      this.stepStart = performance.now();
    }
    this.#waiting.push(frame);
    this.#pump();
  }

  // Each connection begins with a key frame.
  reset() {
    if (this.#decoder?.state === "configured") this.#decoder.close();
    [this.#decoder, this.#waiting, this.#decoding] = [null, [], []];
  }

  get fps() {
    const now = performance.now();
    return this.#drawn.filter((time) => now - time < 2000).length / 2;
  }

  get isRecording() {
    return this.#recorder !== null;
  }

  record(onClip) {
    const mimeType = ["video/mp4", "video/webm"].find((type) => MediaRecorder.isTypeSupported(type));
    const videoBitsPerSecond = Math.max(12 * this.canvas.width * this.canvas.height, 1e6);
    const [recorder, parts] = [new MediaRecorder(this.canvas.captureStream(), { mimeType, videoBitsPerSecond }), []];
    recorder.ondataavailable = ({ data }) => parts.push(data);
    recorder.onstop = () => {
      recorder.stream.getTracks().forEach((track) => track.stop());
      this.#recorder = null;
      onClip(new Blob(parts, { type: mimeType }), mimeType.split("/")[1]);
    };
    (this.#recorder = recorder).start(1000);
  }

  stopRecording() {
    this.#recorder?.stop();
  }

  #pump() {
    clearTimeout(this.#timer);
    while (this.#waiting.length) {
      const early = this.stepStart + this.#waiting[0].index * this.interval - performance.now();
      if (early > 1) return void (this.#timer = setTimeout(() => this.#pump(), early));
      this.#decode(this.#waiting.shift());
    }
  }

  #decode(frame) {
    const type = this.#decoder ? "delta" : "key";
    if (!this.#decoder) {
      // After a start code, a key frame's first unit names the profile and the level.
      const codec = `avc1.${[...frame.data.subarray(5, 8)].map(hex).join("")}`;
      this.#decoder = new VideoDecoder({ output: (picture) => this.#draw(picture), error: this.onFault });
      this.#decoder.configure({ codec, optimizeForLatency: true });
    }
    this.#decoding.push(frame);
    this.#decoder.decode(new EncodedVideoChunk({ type, timestamp: 1000 * frame.step + frame.index, data: frame.data }));
  }

  #draw(picture) {
    const [width, height, now] = [picture.displayWidth, picture.displayHeight, performance.now()];
    if (this.canvas.width !== width || this.canvas.height !== height) Object.assign(this.canvas, { width, height });
    this.context.drawImage(picture, 0, 0);
    picture.close();
    this.hasPicture = true;
    this.#drawn = [...this.#drawn.filter((time) => now - time < 2000), now];
    this.onDrawn(this.#decoding.shift());
  }
}
