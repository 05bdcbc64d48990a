// A grid that requests its rows from the server, a page at a time.

import {
  CellStyleModule,
  type ColDef,
  createGrid,
  type IGetRowsParams,
  InfiniteRowModelModule,
  ModuleRegistry,
  TextFilterModule,
  themeQuartz,
  TooltipModule,
} from "ag-grid-community";
import { callServer, toServerError } from "./api.ts";
import { showMessage } from "./dialogs.ts";
import { createBox, getStyleNonce } from "./dom.ts";
import type { GridPage, TableAddress, TableInfo } from "./types.ts";

interface GridRow {
  number: number;
  cells: string[];
}

const PAGE_SIZE = 100;
const ROW_HEIGHT = 28;
const HEADER_HEIGHT = 32;
const MAX_VISIBLE_ROWS = 11;
const CHARACTER_WIDTH = 7.4;
const THEME = themeQuartz.withParams({
  backgroundColor: "var(--surface)",
  foregroundColor: "var(--text)",
  accentColor: "var(--accent)",
  borderColor: "var(--border)",
  headerBackgroundColor: "var(--subtle)",
  browserColorScheme: "inherit",
  fontFamily: "inherit",
  fontSize: 13,
  dataFontSize: 13,
  headerFontSize: 13,
  headerFontWeight: 600,
  cellHorizontalPadding: 10,
  wrapperBorderRadius: 6,
});

ModuleRegistry.registerModules([InfiniteRowModelModule, TextFilterModule, TooltipModule, CellStyleModule]);

function defineColumns(table: TableInfo, firstPage: GridPage, hasFilters: boolean): ColDef<GridRow>[] {
  const numbers: ColDef<GridRow> = {
    headerName: "",
    valueGetter: ({ data }) => data?.number,
    cellClass: "row-number",
    width: 24 + String(table.row_count).length * CHARACTER_WIDTH,
    minWidth: 30,
    pinned: "left",
    sortable: false,
    resizable: false,
  };
  const columns = table.columns.map(({ name, is_numeric }, index): ColDef<GridRow> => {
    const length = Math.max(name.length + 3, ...(firstPage.cells[index] ?? []).map((cell) => cell.length));
    return {
      colId: String(index),
      headerName: name,
      type: is_numeric ? "rightAligned" : undefined,
      valueGetter: ({ data }) => data?.cells[index],
      tooltipValueGetter: ({ value }) => value,
      cellClassRules: { null: ({ value }) => value === "NULL" },
      width: Math.min(Math.max(length * CHARACTER_WIDTH + 24, 84), 560),
      filter: hasFilters && "agTextColumnFilter",
      filterParams: {
        filterOptions: ["contains"],
        maxNumConditions: 1,
        debounceMs: 300,
        filterPlaceholder: is_numeric ? "> 0" : "filter",
      },
      floatingFilter: hasFilters,
      floatingFilterComponentParams: { filterPlaceholder: true },
      suppressFloatingFilterButton: true,
      suppressHeaderFilterButton: true,
    };
  });
  return [numbers, ...columns];
}

/** Fills `parent` with the grid of `table`. `signal` destroys it. */
export async function mountGrid(
  parent: HTMLElement,
  address: TableAddress,
  table: TableInfo,
  onRowClick: ((rowNumber: number) => void) | null,
  signal: AbortSignal,
): Promise<void> {
  const firstPage = await callServer<GridPage>("get_rows", { ...address, query: {}, start: 0, stop: PAGE_SIZE });
  if (signal.aborted) return;
  const total = `${table.row_count.toLocaleString("en")} ${table.row_count === 1 ? "row" : "rows"}`;
  const [container, count] = [createBox(onRowClick ? "grid has-drill" : "grid"), createBox("", total)];
  const footer = createBox(
    "grid-footer",
    count,
    onRowClick && table.row_count > 0 && "Click a row or a mark for the rows behind it",
  );
  const hasFilters = table.row_count > MAX_VISIBLE_ROWS;
  const columnDefs = defineColumns(table, firstPage, hasFilters);
  parent.replaceChildren(container, footer);
  container.hidden = !table.row_count;
  const hasScrollBar = columnDefs.reduce((sum, column) => sum + (column.width ?? 0), 0) > container.clientWidth;
  const rowsHeight = Math.max(Math.min(table.row_count, MAX_VISIBLE_ROWS), 1) * ROW_HEIGHT;
  container.style.height = `${HEADER_HEIGHT * (hasFilters ? 2 : 1) + rowsHeight + (hasScrollBar ? 20 : 4)}px`;

  let latestFilterKey = "";

  async function getRows(request: IGetRowsParams): Promise<void> {
    const sort = request.sortModel.map(({ colId, sort: order }) => [Number(colId), order]);
    const models = Object.entries<{ filter: string }>(request.filterModel ?? {});
    const filters = models.map(([colId, model]) => [Number(colId), model.filter]);
    const filterKey = (latestFilterKey = JSON.stringify(filters));
    const range = { start: request.startRow, stop: request.endRow };
    try {
      const isFirstPage = !sort.length && !filters.length && !range.start;
      const page = isFirstPage
        ? firstPage
        : await callServer<GridPage>("get_rows", { ...address, query: { sort, filters }, ...range });
      const rows = page.row_numbers.map((number, row) => ({ number, cells: page.cells.map((column) => column[row]) }));
      if (filterKey === latestFilterKey)
        count.textContent = filters.length ? `${page.row_count.toLocaleString("en")} of ${total}` : total;
      request.successCallback(rows, page.row_count);
    } catch (error) {
      request.failCallback();
      if (!signal.aborted) showMessage(toServerError(error));
    }
  }

  const grid = createGrid<GridRow>(container, {
    theme: THEME,
    styleNonce: getStyleNonce(),
    columnDefs,
    rowModelType: "infinite",
    datasource: { getRows: (request) => void getRows(request) },
    cacheBlockSize: PAGE_SIZE,
    maxBlocksInCache: 20,
    rowHeight: ROW_HEIGHT,
    headerHeight: HEADER_HEIGHT,
    floatingFiltersHeight: HEADER_HEIGHT,
    enableCellTextSelection: true,
    ensureDomOrder: true,
    suppressMovableColumns: true,
    tooltipShowMode: "whenTruncated",
    tooltipShowDelay: 300,
    // Tab leaves the grid, and the arrow keys move within it.
    tabToNextCell: () => false,
    onRowClicked: ({ data }) => data && !getSelection()?.toString() && onRowClick?.(data.number),
    onCellKeyDown: ({ data, event }) =>
      data && event instanceof KeyboardEvent && event.key === "Enter" && onRowClick?.(data.number),
  });
  signal.addEventListener("abort", () => grid.destroy());
}
