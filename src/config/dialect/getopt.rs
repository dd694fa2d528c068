//! Parses command lines as GNU `getopt_long` does, with clusters, abbreviations, and operands anywhere. Values need not
//! be UTF-8.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};

use super::Setting;

pub struct Flag {
    short: Option<char>,
    /// The long name is also the key of the setting.
    long: &'static str,
    /// The alias is never abbreviated, so that it makes no other abbreviation ambiguous.
    alias: Option<&'static str>,
    takes: Takes,
    help: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    Nothing,
    /// A switch is written `--flag`, `--flag=on` or `--flag=off`.
    Switch,
    /// The text stands for the value in the help.
    Value(&'static str),
}

impl Flag {
    pub const fn new(short: char, long: &'static str, takes: Takes, help: &'static str) -> Self {
        Self { short: Some(short), ..Self::long(long, takes, help) }
    }

    pub const fn long(long: &'static str, takes: Takes, help: &'static str) -> Self {
        Self { short: None, long, alias: None, takes, help }
    }

    pub const fn or(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
    }

    /// Takes the value from `rest` if the flag needs one and none was attached.
    fn setting(&self, attached: Option<&[u8]>, rest: &mut impl Iterator<Item = OsString>) -> Result<Setting> {
        let place = format!("--{}", self.long);
        let value = match (self.takes, attached) {
            (Takes::Nothing, Some(_)) => bail!("{place} takes no value"),
            (_, Some(value)) => OsStr::from_bytes(value).to_owned(),
            (Takes::Value(word), None) => rest.next().ok_or_else(|| anyhow!("{place} needs a value: {word}"))?,
            (_, None) => "on".into(),
        };
        Ok(Setting::new(self.long, value, place))
    }
}

#[derive(Debug, Default)]
pub struct CommandLine {
    pub(super) flags: Vec<Setting>,
    pub(super) operands: Vec<OsString>,
}

impl CommandLine {
    pub fn parse(table: &[&[Flag]], args: Vec<OsString>) -> Result<Self> {
        let table: Vec<&Flag> = table.iter().copied().flatten().collect();
        let mut line = Self::default();
        let mut args = args.into_iter();
        while let Some(arg) = args.next() {
            match arg.as_bytes() {
                b"--" => line.operands.extend(&mut args),
                [b'-', b'-', long @ ..] => {
                    let mut halves = long.splitn(2, |&byte| byte == b'=');
                    let name = String::from_utf8_lossy(halves.next().unwrap_or_default());
                    line.flags.push(find_long(&table, &name)?.setting(halves.next(), &mut args)?);
                }
                [b'-', cluster @ ..] if !cluster.is_empty() => line.add_cluster(&table, cluster, &mut args)?,
                _ => line.operands.push(arg),
            }
        }
        Ok(line)
    }

    /// Returns the command line `--config FILE`.
    pub fn with_config(file: PathBuf) -> Self {
        Self { flags: vec![Setting::new("config", file, "--config".into())], operands: Vec::new() }
    }

    pub fn has(&self, long: &str) -> bool {
        self.flags.iter().any(|flag| flag.key == long)
    }

    pub fn path(&self, long: &str) -> Option<PathBuf> {
        self.flags.iter().rfind(|flag| flag.key == long)?.path()
    }

    fn add_cluster(
        &mut self,
        table: &[&Flag],
        cluster: &[u8],
        rest: &mut impl Iterator<Item = OsString>,
    ) -> Result<()> {
        for (at, &letter) in cluster.iter().enumerate() {
            let Some(flag) = table.iter().find(|flag| flag.short == Some(letter.into())) else {
                bail!("unknown option -{}", letter.escape_ascii());
            };
            let attached = Some(&cluster[at + 1..]).filter(|v| matches!(flag.takes, Takes::Value(_)) && !v.is_empty());
            self.flags.push(flag.setting(attached, rest)?);
            if attached.is_some() {
                break;
            }
        }
        Ok(())
    }
}

fn find_long<'a>(table: &[&'a Flag], name: &str) -> Result<&'a Flag> {
    if let Some(flag) = table.iter().find(|flag| flag.long == name || flag.alias == Some(name)) {
        return Ok(flag);
    }
    match &table.iter().filter(|flag| flag.long.starts_with(name)).collect::<Vec<_>>()[..] {
        [] => bail!("unknown option --{name}"),
        [only] => Ok(only),
        several => {
            let names: Vec<_> = several.iter().map(|flag| flag.long).collect();
            bail!("--{name} is ambiguous: it may be --{}", names.join(" or --"))
        }
    }
}

/// Returns a line of help for each flag.
pub fn help(table: &[&[Flag]]) -> String {
    let line = |flag: &Flag| {
        let short = flag.short.map_or(String::new(), |letter| format!("-{letter},"));
        let long = match flag.takes {
            Takes::Nothing => flag.long.to_owned(),
            Takes::Switch => format!("{}[=on|off]", flag.long),
            Takes::Value(word) => format!("{}={word}", flag.long),
        };
        format!("  {short:3} --{long:31} {}\n", flag.help)
    };
    table.iter().copied().flatten().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[&[Flag]] = &[&[
        Flag::new('b', "backend", Takes::Value("ADDRESS"), ""),
        Flag::long("backend-refresh", Takes::Value("SECONDS"), "").or("backendrefresh"),
        Flag::new('q', "quiet", Takes::Switch, ""),
        Flag::new('t', "test", Takes::Nothing, ""),
    ]];

    fn read(args: &str) -> String {
        match CommandLine::parse(TABLE, args.split(' ').map(OsString::from).collect()) {
            Ok(line) => {
                let flags = line.flags.iter().map(|flag| format!("{}={}", flag.key, flag.text()));
                flags.chain(line.operands.iter().map(|word| word.display().to_string())).collect::<Vec<_>>().join(" ")
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn reads_what_getopt_long_reads() {
        for (args, expected) in [
            ("a -qtbx - -b -t", "quiet=on test=on backend=x backend=-t a -"),
            ("--backend x --backend-r=1=2 --backendrefresh 3", "backend=x backend-refresh=1=2 backend-refresh=3"),
            ("--q off --quiet=off -- -t", "quiet=on quiet=off off -t"),
            ("--back", "--back is ambiguous: it may be --backend or --backend-refresh"),
            ("--test=on", "--test takes no value"),
            ("-tb", "--backend needs a value: ADDRESS"),
            ("-tx", "unknown option -x"),
            ("--nope=1", "unknown option --nope"),
        ] {
            assert_eq!(read(args), expected);
        }
    }

    #[test]
    fn damaged_lines_give_settings_or_a_cause() {
        super::super::testing::with_damaged("-qtbx --backend=y --q -- z", |args| {
            assert!(!read(&args).is_empty());
        });
    }
}
