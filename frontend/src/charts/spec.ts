// The chart specifications of dmql/rendering/charts/spec.py, as dmql/ui/chart_json.py encodes them. NaN is null.

export interface Scale {
  name: string;
  is_percentage: boolean;
}

export interface Marked {
  mark_group?: number | null;
}

export interface Series extends Marked {
  name: string;
  values: (number | null)[];
  texts: string[];
}

export interface PointSeries extends Marked {
  name: string;
  xs: number[];
  ys: number[];
  texts: string[];
  is_remainder: boolean;
}

export interface ChartNode {
  label: string;
  children: ChartNode[];
  leaf_value: string;
  group: string | null;
  height: number;
  mark?: number | null;
}

export interface ChartSpecs {
  Chart: object;
  BarChart: {
    labels: string[];
    series: Series[];
    scale: Scale;
    annotations: string[];
    reference: [string, number] | null;
  };
  WaterfallChart: Marked & {
    bars: { label: string; start: number; end: number; text: string; is_total: boolean }[];
    scale: Scale;
  };
  Histogram: { edges: number[]; edge_texts: string[]; counts: number[]; scale: Scale };
  PieChart: Marked & { labels: string[]; fractions: number[]; has_remainder: boolean; color_indices?: number[] };
  BoxPlot: {
    boxes: {
      label: string;
      minimum: number;
      q1: number;
      median: number;
      q3: number;
      maximum: number;
      whiskers: [number, number];
      outlier_count: number;
      texts: string[];
    }[];
    scale: Scale;
  };
  Heatmap: { x_title: string; y_title: string; labels: string[]; rows: Series[]; cell_labels: string[][] };
  LineChart: {
    x_title: string;
    labels: string[];
    x_values: number[];
    series: Series[];
    scale: Scale;
    fitted_series: Series[];
    deviations: { position: number }[];
    band: { name: string; lower: (number | null)[]; upper: (number | null)[]; texts: string[] } | null;
  };
  CurveChart: { x: Scale; y: Scale; series: PointSeries[]; baseline: PointSeries | null };
  ScatterPlot: {
    x: Scale;
    y: Scale;
    series: PointSeries[];
    color: [Scale, number[]] | null;
    is_map: boolean;
    is_logarithmic: [boolean, boolean];
  };
  GraphChart: Marked & { edges: { source: string; target: string; weight: number; color: number; text: string }[] };
  TreeChart: Marked & { root: ChartNode };
  Dendrogram: { root: ChartNode; scale: Scale };
  FacetGrid: { charts: Chart[] };
}

export type Chart = {
  [K in keyof ChartSpecs]: ChartSpecs[K] & { type: K; title: string; caption: string };
}[keyof ChartSpecs];
