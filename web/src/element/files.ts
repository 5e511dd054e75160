import { html, nothing } from "lit";
import { until } from "lit/directives/until.js";
import type { Attachment } from "../client/index.js";
import { icon, iconButton } from "./parts.js";
import type { Session } from "./session.js";

const PICTURE = /^image\/(png|jpeg|gif|webp)$/;

/** Shows attachments. They are fetched by script, since an `<img>` cannot carry a token. */
export class Files {
  #session: Session;
  #urls = new Map<string, Promise<string>>();
  #enlarged: { name: string; url: string } | undefined;

  constructor(session: Session) {
    this.#session = session;
  }

  close(): void {
    for (const url of this.#urls.values()) url.then(URL.revokeObjectURL, () => {});
  }

  view(file: Attachment) {
    const open = () => this.#session.attempt(this.#open(file));
    if (!PICTURE.test(file.media_type)) {
      return html`<button type="button" class="file" @click=${open}>${label(file.name, size(file.size))}</button>`;
    }
    const picture = this.#url(file).then(
      (url) => html`<img src=${url} alt="">`,
      () => icon("file"),
    );
    return html`<button type="button" class="file picture" aria-label=${file.name} title=${file.name} @click=${open}>${until(picture)}</button>`;
  }

  dialog() {
    const { name, url } = this.#enlarged ?? {};
    return html`<dialog aria-label=${name ?? nothing} @click=${() => this.#dialog()?.close()}>
      ${iconButton("close", this.#session.host.phrases.close, () => {})}
      ${url ? html`<img src=${url} alt=${name}>` : nothing}
    </dialog>`;
  }

  #dialog() {
    return this.#session.host.shadowRoot?.querySelector("dialog");
  }

  async #open(file: Attachment): Promise<void> {
    const url = await this.#url(file).catch(() => {
      this.#urls.delete(file.id);
      return this.#url(file);
    });
    if (PICTURE.test(file.media_type)) {
      this.#enlarged = { name: file.name, url };
      this.#session.host.requestUpdate();
      this.#dialog()?.showModal();
    } else Object.assign(document.createElement("a"), { href: url, download: file.name }).click();
  }

  #url({ id, media_type }: Attachment): Promise<string> {
    const { client, conversation } = this.#session;
    // A blob has this page's origin, so it must never be of a type that can hold a script.
    const type = PICTURE.test(media_type) ? media_type : "application/octet-stream";
    const url =
      this.#urls.get(id) ??
      client
        .download(conversation.id, id)
        .then((blob) => URL.createObjectURL(new Blob([blob], { type })));
    this.#urls.set(id, url);
    return url;
  }
}

export function label(name: string, detail: string, busy = false) {
  return html`${icon(busy ? "spinner" : "file")}<span><bdi>${name}</bdi><small>${detail}</small></span>`;
}

function size(bytes: number): string {
  const [unit, scale] =
    bytes < 1e3 ? ["byte", 1] : bytes < 1e6 ? ["kilobyte", 1e3] : ["megabyte", 1e6];
  const unitDisplay = scale === 1 ? "long" : "short";
  return (bytes / scale).toLocaleString([], {
    style: "unit",
    unit,
    unitDisplay,
    maximumFractionDigits: 1,
  });
}
