import { defineConfig } from "vite";

export default defineConfig({
  // The server replaces this placeholder in each response.
  html: { cspNonce: "__STYLE_NONCE__" },
  build: {
    outDir: "../dmql/ui/static",
    emptyOutDir: true,
    license: { fileName: "third-party-licenses.md" },
    chunkSizeWarningLimit: 1200,
  },
});
