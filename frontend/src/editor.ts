// A cell's editor. Completions and syntax errors come from the server's parser.

import {
  acceptCompletion,
  autocompletion,
  type CompletionContext,
  type CompletionResult,
} from "@codemirror/autocomplete";
import { defaultKeymap, history, historyKeymap } from "@codemirror/commands";
import { PostgreSQL, SQLDialect } from "@codemirror/lang-sql";
import { bracketMatching, HighlightStyle, type Language, syntaxHighlighting } from "@codemirror/language";
import { type Diagnostic, forceLinting, linter } from "@codemirror/lint";
import { Prec, StateEffect } from "@codemirror/state";
import { EditorView, keymap, placeholder } from "@codemirror/view";
import { tags } from "@lezer/highlight";
import { callServer } from "./api.ts";
import { getStyleNonce } from "./dom.ts";
import type { ServerError } from "./types.ts";

const SQL_KEYWORDS = `all alter and asc between case cast create delete desc distinct else end exists having in inner insert
  interval is join left like limit not null offset on or right select table then union update values view when`;
const HIGHLIGHT_STYLE = HighlightStyle.define([
  { tag: [tags.keyword, tags.null], class: "token-keyword" },
  { tag: tags.string, class: "token-string" },
  { tag: tags.special(tags.string), class: "token-name" },
  { tag: [tags.number, tags.bool], class: "token-number" },
  { tag: tags.comment, class: "token-comment" },
]);
const refreshDiagnostics = StateEffect.define<null>();
let language: Language;

export function defineLanguage(keywords: string[]): void {
  const words = [...keywords, ...SQL_KEYWORDS.split(/\s+/)].join(" ");
  language = SQLDialect.define({ ...PostgreSQL.spec, keywords: words, types: "" }).language;
}

export interface EditorHost {
  /** Handlers by CodeMirror key name. Each returns whether it handled the key. */
  keys: Record<string, () => boolean>;
  onChange(): void;
  listPrecedingIds(): string[];
  /** Returns the error of the last run, if the text has not changed since. */
  getRunError(): ServerError | null;
}

/** Converts the server's offset in code points to one in UTF-16 units. */
function toUnitOffset(text: string, offset: number): number {
  return Array.from(text).slice(0, offset).join("").length;
}

async function completeText(context: CompletionContext, host: EditorHost): Promise<CompletionResult | null> {
  if (!context.explicit && !context.matchBefore(/[\p{L}_][\p{L}\p{N}_]*\.?$/u)) return null;
  const text = context.state.doc.toString();
  const position = Array.from(text.slice(0, context.pos)).length;
  const request = { text, position, preceding: host.listPrecedingIds() };
  const completions = await callServer<[string, number, string][]>("complete_text", request).catch(() => []);
  const options = completions.map(([label, , detail]) => ({ label, detail }));
  const from = toUnitOffset(text, position - (completions[0]?.[1] ?? 0));
  // A menu that only repeats the typed word would capture Enter.
  const isTyped = completions[0]?.[0] === text.slice(from, context.pos);
  return isTyped && !context.explicit ? null : { from, options, filter: false };
}

async function listDiagnostics(view: EditorView, host: EditorHost): Promise<Diagnostic[]> {
  const text = view.state.doc.toString();
  const runError = host.getRunError();
  const error = runError ?? (await callServer<ServerError | null>("check_syntax", { text }).catch(() => null));
  if (typeof error?.start !== "number" || typeof error.end !== "number") return [];
  const [from, to] = [toUnitOffset(text, error.start), toUnitOffset(text, error.end)];
  // The end of the text is still being typed.
  if (!runError && to >= text.trimEnd().length) return [];
  return [{ from, to, severity: "error", message: [error.message, error.hint].filter(Boolean).join("\n") }];
}

export function createEditor(text: string, host: EditorHost): EditorView {
  const hostKeys = Object.entries(host.keys).map(([key, run]) => ({ key, run }));
  return new EditorView({
    doc: text,
    extensions: [
      EditorView.cspNonce.of(getStyleNonce()),
      EditorView.lineWrapping,
      EditorView.contentAttributes.of({ "aria-label": "Statements" }),
      EditorView.updateListener.of((update) => update.docChanged && host.onChange()),
      language,
      syntaxHighlighting(HIGHLIGHT_STYLE),
      bracketMatching(),
      history(),
      placeholder("A statement, such as: mine associations from sales"),
      autocompletion({ override: [(context) => completeText(context, host)], icons: false }),
      linter((view) => listDiagnostics(view, host), {
        needsRefresh: (update) =>
          update.transactions.some((change) => change.effects.some((effect) => effect.is(refreshDiagnostics))),
      }),
      Prec.high(keymap.of([{ key: "Tab", run: acceptCompletion }, ...hostKeys])),
      keymap.of([...defaultKeymap, ...historyKeymap]),
    ],
  });
}

export function underlineErrors(view: EditorView): void {
  view.dispatch({ effects: refreshDiagnostics.of(null) });
  forceLinting(view);
}
