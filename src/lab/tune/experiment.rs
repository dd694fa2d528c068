//! Parses an experiment file, and expands its matrix into cells. Every setting is validated here, before any server
//! starts.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;
use toml::{Spanned, Table, Value};

use super::merge::merge;
use super::metric::{Metric, Statistic};
use super::servers::ServerKind;
use super::settings::{Settings, Time};
use crate::config::text;
use crate::sys::disk::{Disk, LocalDisk};

const FORMAT: i64 = 1;
const MAX_CELLS: usize = 10_000;
const SERVER: &str = "server";

pub struct Experiment {
    pub title: String,
    pub description: String,
    pub statistic: Statistic,
    pub quick: bool,
    pub programs: BTreeMap<ServerKind, PathBuf>,
    pub comparisons: Vec<Comparison>,
}

pub struct Comparison {
    pub name: String,
    pub description: String,
    pub repeats: usize,
    pub show: Vec<Metric>,
    pub cells: Vec<Cell>,
}

/// The cells of a row stand side by side, and are compared with its first.
pub struct Cell {
    pub row: String,
    pub column: String,
    pub server: ServerKind,
    pub settings: Settings,
    pub note: Option<String>,
}

/// The command line and the host change these things about the file.
#[derive(Default)]
pub struct Overrides {
    pub only: Vec<String>,
    pub programs: Vec<(ServerKind, PathBuf)>,
    pub repeats: Option<NonZeroUsize>,
    pub duration: Option<Duration>,
    pub quick: bool,
    pub descriptors: u64,
    pub cores: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "format")]
    _format: i64,
    title: Option<String>,
    #[serde(default)]
    description: String,
    #[serde(default)]
    statistic: Statistic,
    #[serde(default)]
    programs: BTreeMap<ServerKind, PathBuf>,
    #[serde(default)]
    defaults: Table,
    comparison: Vec<Spanned<Table>>,
}

impl Experiment {
    pub fn load(path: &Path, overrides: &Overrides) -> anyhow::Result<Self> {
        let bytes = LocalDisk.read(path).with_context(|| format!("cannot read the experiment {}", path.display()))?;
        Self::parse(&text::decode(&bytes), path, overrides)
    }

    fn parse(text: &str, path: &Path, overrides: &Overrides) -> anyhow::Result<Self> {
        let place = |offset: usize| {
            format!("{}:{}", path.display(), text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1)
        };
        let locate =
            |error: toml::de::Error| anyhow!("{}: {}", place(error.span().map_or(0, |at| at.start)), error.message());
        match toml::from_str::<Table>(text).map_err(locate)?.get("format") {
            Some(Value::Integer(FORMAT)) => {}
            Some(other) => bail!("{}: this Ringbolt reads format {FORMAT}, not {other}", path.display()),
            None => bail!("{}: an experiment starts with the line `format = {FORMAT}`", path.display()),
        }
        let file: File = toml::from_str(text).map_err(locate)?;
        let mut comparisons: Vec<Comparison> = Vec::new();
        for table in file.comparison {
            let place = place(table.span().start);
            let mut keys = file.defaults.clone();
            merge(&mut keys, table.into_inner());
            let comparison = Comparison::read(keys, overrides)
                .with_context(|| format!("{place}: in this [[comparison]], or in [defaults]"))?;
            let name = &comparison.name;
            ensure!(comparisons.iter().all(|other| other.name != *name), "{place}: the name {name:?} is used twice");
            comparisons.push(comparison);
        }
        let names: Vec<&str> = comparisons.iter().map(|comparison| comparison.name.as_str()).collect();
        if let Some(unknown) = overrides.only.iter().find(|name| !names.contains(&name.as_str())) {
            bail!("{} has no comparison {unknown:?}: choose from {}", path.display(), names.join(", "));
        }
        comparisons.retain(|comparison| overrides.only.is_empty() || overrides.only.contains(&comparison.name));
        let folder = path.parent().unwrap_or(Path::new(""));
        let in_file = file.programs.into_iter().map(|(kind, program)| (kind, folder.join(program)));
        Ok(Self {
            title: file.title.unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into_owned()),
            description: file.description,
            statistic: file.statistic,
            quick: overrides.quick,
            programs: in_file.chain(overrides.programs.iter().cloned()).collect(),
            comparisons,
        })
    }
}

impl Comparison {
    fn read(mut keys: Table, overrides: &Overrides) -> anyhow::Result<Self> {
        let name: String = take(&mut keys, "name")?.context("it needs a `name`")?;
        let is_plain =
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        ensure!(is_plain, "the name {name:?} goes into file names: use letters, digits, - and _");
        let description = take(&mut keys, "description")?.unwrap_or_default();
        let repeats = overrides.repeats.or(take(&mut keys, "repeats")?).map_or(3, NonZeroUsize::get);
        ensure!(repeats <= 1000, "`repeats` can be at most 1000");
        let repeats = if overrides.quick && overrides.repeats.is_none() { 1 } else { repeats };
        let show: Option<Vec<Metric>> = take(&mut keys, "show")?;
        let servers: Vec<ServerKind> = take(&mut keys, "servers")?.unwrap_or(vec![ServerKind::Ringbolt]);

        let mut axes = Vec::new();
        let mut vary: Table = take(&mut keys, "vary")?.unwrap_or_default();
        if let Some(shards) = vary.get_mut("shards").filter(|shards| shards.as_str() == Some("auto")) {
            *shards = shard_counts(overrides.cores).into();
        }
        list_axes("", vary, &mut axes)?;
        let named = (SERVER.to_owned(), servers.iter().map(|server| server.name().into()).collect());
        match servers[..] {
            [ServerKind::Ringbolt] if !axes.is_empty() => {}
            [_] => axes.insert(0, named),
            _ => axes.push(named),
        }
        let across = match take::<String>(&mut keys, "across")? {
            None => axes.len() - 1,
            Some(across) => {
                axes.iter().position(|(key, _)| *key == across).context("`across` must name a key of `vary`")?
            }
        };
        let across = axes.remove(across);
        axes.push(across);

        let count = axes.iter().fold(1, |count: usize, (_, values)| count.saturating_mul(values.len()));
        ensure!((1..=MAX_CELLS).contains(&count), "`servers` and `vary` must give from 1 to {MAX_CELLS} cells");
        let cell = |index| Cell::new(&keys, servers[0], &choices(&axes, index), overrides);
        let cells = (0..count).map(cell).collect::<anyhow::Result<Vec<_>>>()?;
        let can_pair = |[one, other]: [&Settings; 2]| {
            one.paired == other.paired && (!one.paired || one.placement == other.placement)
        };
        ensure!(
            cells.windows(2).all(|two| two[0].row != two[1].row || can_pair([&two[0].settings, &two[1].settings])),
            "the cells of a paired row run together: do not vary `paired` or `placement` across them"
        );
        let show = show.filter(|show| !show.is_empty()).unwrap_or_else(|| Metric::usual(cells[0].settings.method));
        Ok(Self { name, description, repeats, show, cells })
    }
}

impl Cell {
    fn new(
        keys: &Table,
        mut server: ServerKind,
        choices: &[(&str, &Value)],
        overrides: &Overrides,
    ) -> anyhow::Result<Self> {
        let mut keys = keys.clone();
        for &(path, value) in choices {
            let nest = |inner, key: &str| Value::Table(Table::from_iter([(key.to_owned(), inner)]));
            match path.rsplit('.').fold(value.clone(), nest) {
                _ if path == SERVER => server = value.clone().try_into()?,
                Value::Table(nested) => merge(&mut keys, nested),
                _ => {}
            }
        }
        ensure!(keys.get("http").is_none_or(Value::is_str), "write `http` in quotes, as in http = \"2\"");
        let per_shard: Option<NonZeroUsize> = take(&mut keys, "clients_per_shard")?;
        let mut settings: Settings = keys.try_into().map_err(one_line)?;
        ensure!(per_shard.is_none() || settings.clients.is_none(), "set `clients` or `clients_per_shard`, not both");
        settings.clients = settings.clients.or(per_shard.map(|clients| clients.saturating_mul(settings.shards)));
        settings.duration = overrides.duration.map_or(settings.duration, Time);
        settings.check()?;
        if server != ServerKind::Ringbolt {
            settings.ringbolt.clear();
        }
        if overrides.quick {
            settings.shrink();
        }
        let note = settings.fit(overrides.descriptors);

        // A label gives the count that is really used.
        let label = |&(path, value): &(&str, &Value)| match (path, value) {
            (SERVER, _) => server.name().to_owned(),
            ("hold", _) => format!("hold={}", settings.hold),
            ("clients", _) => format!("clients={}", settings.clients()),
            ("stall", _) => format!("stall={}", settings.stall),
            ("certificates", _) => format!("certificates={}", settings.certificates),
            (_, Value::String(text)) => format!("{}={text}", path.trim_start_matches("ringbolt.")),
            _ => format!("{}={value}", path.trim_start_matches("ringbolt.")),
        };
        let mut labels: Vec<String> = choices.iter().map(label).collect();
        let column = labels.pop().unwrap_or_default();
        Ok(Self { row: labels.join(" "), column, server, settings, note })
    }
}

pub(super) fn cell_name(row: &str, column: &str) -> String {
    row.split_whitespace().chain([column]).collect::<Vec<_>>().join(", ")
}

/// Doubles from one shard up to half of the cores, which leaves the other half to the clients and the backend. The
/// list always reaches two, so that there is something to compare.
fn shard_counts(cores: usize) -> Vec<i64> {
    let most = (cores as i64 / 2).max(2);
    (0..).map(|power| 1 << power).take_while(|count| *count < most).chain([most]).collect()
}

/// Turns `vary`, whose tables may nest, into dotted keys with their values.
fn list_axes(prefix: &str, vary: Table, axes: &mut Vec<(String, Vec<Value>)>) -> anyhow::Result<()> {
    for (key, values) in vary {
        match values {
            Value::Array(values) => axes.push((format!("{prefix}{key}"), values)),
            Value::Table(inner) => list_axes(&format!("{prefix}{key}."), inner, axes)?,
            _ => bail!("`vary.{prefix}{key}` must be a list of values"),
        }
    }
    Ok(())
}

/// Returns the value of each axis in cell number `index`. The last axis changes fastest.
fn choices(axes: &[(String, Vec<Value>)], mut index: usize) -> Vec<(&str, &Value)> {
    let mut chosen = Vec::new();
    for (key, values) in axes.iter().rev() {
        chosen.insert(0, (key.as_str(), &values[index % values.len()]));
        index /= values.len();
    }
    chosen
}

fn take<T: for<'de> Deserialize<'de>>(keys: &mut Table, key: &str) -> anyhow::Result<Option<T>> {
    keys.remove(key).map(Value::try_into).transpose().map_err(one_line).with_context(|| format!("`{key}`"))
}

fn one_line(error: toml::de::Error) -> anyhow::Error {
    anyhow!("{}", error.to_string().trim().replace('\n', " "))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{Experiment, Overrides, Path};

    const MATRIX: &str = "format = 1\n[defaults]\nringbolt.ktls_threshold = 5\n[[comparison]]\nname = 'a'\n\
        across = 'ringbolt.ktls'\nvary = { hold = [10, 10000], ringbolt.ktls = ['off', 'auto'] }\n";

    fn parse(text: &str) -> anyhow::Result<Experiment> {
        Experiment::parse(text, Path::new("x.toml"), &Overrides { descriptors: 20_000, ..Overrides::default() })
    }

    #[test]
    fn a_matrix_is_expanded_and_fitted() {
        let cells = parse(MATRIX).unwrap().comparisons.remove(0).cells;
        let labels: Vec<_> = cells.iter().map(|cell| format!("{}|{}", cell.row, cell.column)).collect();
        assert_eq!(labels, ["hold=10|ktls=off", "hold=10|ktls=auto", "hold=9000|ktls=off", "hold=9000|ktls=auto"]);
        assert_eq!(cells[3].settings.ringbolt.to_string(), "ktls = \"auto\"\nktls_threshold = 5\n");
        assert!(cells[0].note.is_none() && cells[3].note.as_ref().unwrap().contains("10000 do not fit"));
    }

    #[test]
    fn shards_and_clients_follow_the_cores() {
        let text = "format = 1\n[[comparison]]\nname = 'a'\nvary.shards = 'auto'\nclients_per_shard = 3\n";
        for (cores, shards) in [(1, &[1, 2][..]), (2, &[1, 2]), (16, &[1, 2, 4, 8]), (24, &[1, 2, 4, 8, 12])] {
            let overrides = Overrides { descriptors: 20_000, cores, ..Overrides::default() };
            let cells = Experiment::parse(text, Path::new("x.toml"), &overrides).unwrap().comparisons.remove(0).cells;
            assert_eq!(cells.iter().map(|cell| cell.settings.shards.get()).collect::<Vec<_>>(), shards);
            assert!(cells.iter().all(|cell| cell.settings.clients() == 3 * cell.settings.shards.get()));
        }
    }

    #[test]
    fn the_shipped_experiments_are_valid() {
        for name in ["classic", "ktls", "memory", "peers", "scaling", "shards"] {
            let path = format!("{}/scripts/experiments/{name}.toml", env!("CARGO_MANIFEST_DIR"));
            assert!(!parse(&std::fs::read_to_string(path).unwrap()).unwrap().comparisons.is_empty());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 500, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_error_names_the_file(start in 0..MATRIX.len() - 12, length in 0..12_usize, insert in r"(0|\[\]|\.|é)?") {
            let mut text = MATRIX.to_owned();
            text.replace_range(start..start + length, &insert);
            prop_assert!(parse(&text).err().is_none_or(|error| error.to_string().starts_with("x.toml")));
        }
    }
}
