/** A form for a JSON Schema, and the way back from the form to a value. */

import { html, nothing } from "lit";
import { fit, humanize } from "./parts.js";
import type { Words } from "./words.js";

export interface Schema {
  $ref?: string;
  $defs?: Record<string, Schema>;
  anyOf?: Schema[];
  oneOf?: Schema[];
  type?: string | string[];
  title?: string;
  description?: string;
  default?: unknown;
  enum?: unknown[];
  const?: unknown;
  format?: string;
  minimum?: number;
  maximum?: number;
  items?: Schema;
  properties?: Record<string, Schema>;
  required?: string[];
}

export interface Choice {
  label: string;
  value: unknown;
}

interface Field {
  name: string;
  label: string;
  schema: Schema & { nullable?: boolean };
  required: boolean;
  choices?: Choice[];
}

const INPUT_TYPES: Record<string, string> = {
  date: "date",
  time: "time",
  email: "email",
  uri: "url",
};

export class Form {
  #fields: Field[];
  #words: Words;
  #isObject: boolean;

  constructor(root: Schema, question: string, words: Words) {
    const field = (name: string, raw: Schema, required: boolean, label?: string): Field => {
      const schema = resolve(raw, root);
      const listed = schema.type === "array" && schema.items ? resolve(schema.items, root) : schema;
      const choices = choicesOf(listed, words);
      return { name, label: label ?? raw.title ?? humanize(name), schema, required, choices };
    };
    const { properties, required = [] } = resolve(root, root);
    this.#words = words;
    this.#isObject = !!properties;
    this.#fields = properties
      ? Object.entries(properties).map(([name, raw]) => field(name, raw, required.includes(name)))
      : [field("answer", root, true, question)];
  }

  /** The possible answers, if there are so few that each can be a button. */
  get buttons(): Choice[] | undefined {
    const [only] = this.#fields;
    const few = only?.choices && only.choices.length <= 6 && only.schema.type !== "array";
    return !this.#isObject && few ? only.choices : undefined;
  }

  view() {
    return this.#fields.map((field, index) => {
      const { label, schema, choices } = field;
      const name = `field${index}`;
      const needed = field.required && !schema.nullable;
      const caption = html`<span class=${this.#isObject ? "caption" : "unseen"} dir="auto">${label}${
        needed || (schema.default ?? "") !== ""
          ? nothing
          : html` <small>${this.#words.optional}</small>`
      }</span>`;
      const help =
        this.#isObject && schema.description
          ? html`<small dir="auto">${schema.description}</small>`
          : nothing;
      const many = schema.type === "array";
      if (choices && (many || choices.length <= 4)) {
        const preset = [schema.default].flat();
        return html`<fieldset class="field"><legend>${caption}</legend><div class="options">${choices.map(
          (choice, at) =>
            html`<label><input type=${many ? "checkbox" : "radio"} name=${name} value=${at} ?required=${needed && !many} ?checked=${preset.includes(choice.value)}>${choice.label}</label>`,
        )}</div>${help}</fieldset>`;
      }
      return html`<label class="field">${caption}${control(field, name, needed)}${help}</label>`;
    });
  }

  /** Throws if a field that takes JSON holds something else. */
  read(form: HTMLFormElement): unknown {
    const data = new FormData(form);
    const entries = this.#fields.map((field, index) => {
      const given = data.getAll(`field${index}`).map(String).filter(Boolean);
      return [field.name, this.#parse(field, given)] as const;
    });
    return this.#isObject ? Object.fromEntries(entries) : entries[0]?.[1];
  }

  #parse({ schema, choices, required, label }: Field, given: string[]): unknown {
    const chosen = given.map((at) => choices?.[Number(at)]?.value);
    if (choices && schema.type === "array") return chosen;
    const [text] = given;
    if (text === undefined) return required ? null : undefined;
    if (choices) return chosen[0];
    if (schema.type === "string") return text;
    if (isNumber(schema)) return Number(text);
    try {
      return JSON.parse(text);
    } catch {
      throw new Error(`${label}: ${this.#words.invalidJson}`);
    }
  }
}

function isNumber({ type }: Schema): boolean {
  return type === "number" || type === "integer";
}

function control({ schema, choices }: Field, name: string, needed: boolean) {
  if (choices) {
    return html`<select name=${name} ?required=${needed}><option value=""></option>${choices.map(
      ({ label, value }, at) =>
        html`<option value=${at} ?selected=${value === schema.default}>${label}</option>`,
    )}</select>`;
  }
  if (isNumber(schema)) {
    return html`<input type="number" name=${name} ?required=${needed} value=${schema.default ?? nothing} step=${schema.type === "integer" ? 1 : "any"} min=${schema.minimum ?? nothing} max=${schema.maximum ?? nothing}>`;
  }
  if (schema.type === "string") {
    return html`<input type=${INPUT_TYPES[schema.format ?? ""] ?? "text"} name=${name} ?required=${needed} value=${schema.default ?? nothing} dir="auto" autocomplete="off">`;
  }
  return html`<textarea name=${name} ?required=${needed} placeholder="JSON" @input=${(event: Event) => fit(event.target as HTMLTextAreaElement)}></textarea>`;
}

/** Follows references, and reduces a union to its first member that is not null. */
function resolve(schema: Schema, root: Schema, depth = 0): Field["schema"] {
  const { $ref, anyOf, oneOf, ...own } = schema;
  if (depth > 8) return own;
  if ($ref) {
    return {
      ...resolve(root.$defs?.[$ref.replace("#/$defs/", "")] ?? {}, root, depth + 1),
      ...own,
    };
  }
  const members =
    anyOf ?? oneOf ?? (Array.isArray(own.type) ? own.type.map((type) => ({ type })) : []);
  const real: Schema[] = members.filter(({ type }) => type !== "null");
  if (!real[0]) return own;
  const nullable = real.length < members.length;
  if (real.every((member) => "const" in member)) return { ...own, oneOf: real, nullable };
  const first = resolve(real[0], root, depth + 1);
  return { ...first, ...own, type: first.type ?? own.type, nullable };
}

function choicesOf(schema: Schema, words: Words): Choice[] | undefined {
  if (schema.type === "boolean") {
    return [
      { label: words.yes, value: true },
      { label: words.no, value: false },
    ];
  }
  const options: Schema[] | undefined =
    schema.oneOf ??
    (schema.enum ?? ("const" in schema ? [schema.const] : undefined))?.map((value) => ({
      const: value,
    }));
  return options?.map((option) => ({
    label: option.title ?? String(option.const),
    value: option.const,
  }));
}
