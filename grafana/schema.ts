// Joins the types of @grafana/schema into the type of a dashboard file. check_schema compiles the file against it.

import type * as common from "@grafana/schema/dist/types/common/common.gen";
import type * as stat from "@grafana/schema/dist/types/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as table from "@grafana/schema/dist/types/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as series from "@grafana/schema/dist/types/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";
import type * as core from "@grafana/schema/dist/types/raw/dashboard/x/dashboard_types.gen";

/** JSON holds the values of an enum, which TypeScript does not otherwise accept in its place. */
type Json<T> = T extends string ? `${T}` : T extends object ? { [Key in keyof T]: Json<T[Key]> } : T;

/** Data sources and kinds of variable add fields that the schema does not list. */
type Open<T> = T & Record<string, unknown>;

/** The core schema accepts any options, so each kind of panel gets those of its own schema. */
type Panel<Kind, Options, Custom> = Omit<core.Panel, "type" | "options" | "fieldConfig" | "targets"> & {
  type: Kind;
  options: Options;
  targets: Open<common.DataQuery>[];
  fieldConfig: Omit<core.FieldConfigSource, "defaults"> & {
    // Grafana fills in the defaults of the fields that are left out.
    defaults: Omit<core.FieldConfig, "custom"> & { custom?: Partial<Custom> };
  };
};

export type Dashboard = Json<
  Omit<core.Dashboard, "panels" | "annotations" | "templating"> & {
    annotations: { list: Open<core.AnnotationQuery>[] };
    templating: { list: Open<core.VariableModel>[] };
    panels: (
      | core.RowPanel
      | Panel<"stat", stat.Options, never>
      | Panel<"table", table.Options, common.TableFieldOptions>
      | Panel<"timeseries", series.Options, series.FieldConfig>
    )[];
  }
>;
