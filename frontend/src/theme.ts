// Selects the light or dark theme. It follows the system until the user chooses.

const systemDark = matchMedia("(prefers-color-scheme: dark)");
export const themeEvents = new EventTarget();

export function isDarkTheme(): boolean {
  return (localStorage.getItem("theme") ?? (systemDark.matches ? "dark" : "light")) === "dark";
}

export function applyTheme(): void {
  document.documentElement.dataset.theme = isDarkTheme() ? "dark" : "light";
  themeEvents.dispatchEvent(new Event("change"));
}

export function toggleTheme(): void {
  localStorage.setItem("theme", isDarkTheme() ? "light" : "dark");
  applyTheme();
}

export function getThemeColor(name: string): string {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

systemDark.addEventListener("change", applyTheme);
