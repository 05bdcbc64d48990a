// The JSON of the server's responses, as declared in dmql/ui.

export interface ServerError {
  message: string;
  hint?: string | null;
  start?: number | null;
  end?: number | null;
}

export interface NotebookState {
  path: string | null;
  cells: { id: string; text: string }[];
  is_modified: boolean;
  revision: number;
}

export interface TableInfo {
  name: string;
  columns: { name: string; is_numeric: boolean }[];
  row_count: number;
}

export interface ThresholdSlider {
  name: string;
  description: string;
  value: number;
  maximum: number;
  is_percentage: boolean;
}

export interface ItemFilter {
  columns: string[];
  items: string[];
  condition: string | null;
}

export interface AxisControl {
  label: string;
  operations: Record<string, string>;
  slices: [string, string][];
}

export interface ResultControls {
  sliders: ThresholdSlider[];
  item_filter: ItemFilter | null;
  axes: AxisControl[];
}

export interface Output {
  id: number;
  statement: string;
  seconds: number;
  notes: string[];
  tables: TableInfo[];
  text: string | null;
  has_plan: boolean;
  has_display_clause: boolean;
  can_drill: boolean;
  controls: ResultControls;
}

export interface CellRun {
  text: string;
  outputs: Output[];
  error: ServerError | null;
  is_partial: boolean;
}

export type StatementEdit =
  | { type: "set_option"; name: string; value: string }
  | { type: "filter_item"; item: string; column: string | null }
  | { type: "clear_filter" }
  | { type: "set_display"; form: string }
  | { type: "append_statement"; text: string };

/** Identifies one table of one statement's result. */
export interface TableAddress {
  output: number;
  table: string;
}

export interface GridPage {
  row_count: number;
  row_numbers: number[];
  cells: string[][];
}

export interface CatalogEntry {
  name: string;
  sql: string;
  detail: string;
  actions: Record<string, string>;
  columns: { name: string; sql: string; type: string }[];
}

export type Catalog = Record<string, CatalogEntry[]>;

export interface FormField {
  keyword: string;
  placeholder: string;
  description: string;
  is_flag: boolean;
  is_text: boolean;
  choices: string[];
  methods: string[];
}

export interface TaskForm {
  kind: string;
  summary: string;
  example: string;
  clauses: FormField[];
  methods: string[];
  options: FormField[];
}
