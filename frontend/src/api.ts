// Calls the server with the launch token.

import { createElement } from "./dom.ts";
import type { ServerError } from "./types.ts";

export class RequestError extends Error {
  /** The HTTP status, or 0 if the server did not answer. */
  readonly status: number;
  readonly detail: ServerError;

  constructor(status: number, detail: ServerError) {
    super(detail.message);
    this.status = status;
    this.detail = detail;
  }
}

/** Moves the token from the URL to this tab's storage, so that it is in no bookmark or screenshot. */
function readToken(): string {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
  return sessionStorage.getItem("token") ?? "";
}

async function sendRequest(path: string, body: BodyInit): Promise<Response> {
  const headers = { authorization: `Bearer ${readToken()}` };
  const response = await fetch(`/api/${path}`, { method: "POST", headers, body }).catch(() => {
    throw new RequestError(0, { message: "the server does not answer", hint: "start `dmql ui` again" });
  });
  if (!response.ok) {
    const fallback = { message: "the server failed", hint: "its terminal has the details" };
    throw new RequestError(response.status, await response.json().catch(() => fallback));
  }
  return response;
}

export async function callServer<T>(endpoint: string, parameters: object = {}): Promise<T> {
  // A lone surrogate, as half of a deleted emoji, is not valid in JSON for the server.
  const body = JSON.stringify(parameters, (_, value) => (typeof value === "string" ? value.toWellFormed() : value));
  return (await sendRequest(endpoint, body)).json();
}

export async function uploadFile(file: File): Promise<{ name: string; statement: string }> {
  return (await sendRequest(`upload_file?name=${encodeURIComponent(file.name)}`, file)).json();
}

export async function downloadFile(endpoint: string, parameters: object, fileName: string): Promise<void> {
  const url = URL.createObjectURL(await (await sendRequest(endpoint, JSON.stringify(parameters))).blob());
  createElement("a", { href: url, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

export function toServerError(error: unknown): ServerError {
  return error instanceof RequestError ? error.detail : { message: String(error) };
}
