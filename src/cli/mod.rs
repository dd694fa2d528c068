//! Parses the arguments and runs the command, each of which has a file. Commands, flags and exit codes are released
//! interfaces. The doc comments on clap's types are the help text.

mod bench;
mod check;
mod control;
mod convert;
mod dialect;
mod doctor;
mod hitch;
mod output;
mod serve;
mod speed;
mod stud;
mod ticket_key;
mod tune;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use self::output::print;
use crate::config::pkcs11::{mentions_pin, without_pins};

/// A TLS terminator for Linux, on io_uring and kernel TLS
#[derive(Parser)]
#[command(name = "ringbolt", version)]
enum Command {
    /// Run the server; with no arguments, a test page at https://localhost:8443
    #[command(
        after_help = "Signals: HUP reloads, USR2 upgrades the binary, TERM and INT drain; a second exits at once."
    )]
    Serve(serve::Args),
    /// Load all that serve would, bind nothing, and list the certificates
    Check(serve::Args),
    /// Show a running server's listeners, backends, certificates and last reload
    Status(control::StatusArgs),
    /// List a running server's open connections
    Connections(control::ConnectionsArgs),
    /// End the connections that match the filters
    Close(control::ConnectionsArgs),
    /// Make a running server read its configuration again, and wait for the result
    Reload(control::Server),
    /// Replace a running server with the program now at its path, and wait for the result
    Upgrade(control::Server),
    /// Stop or resume new work for a backend of a running server
    Backend(control::BackendArgs),
    /// Say what this host can do, and how to fix each lack
    Doctor(doctor::Args),
    /// Create or rotate a fleet's ticket key file
    TicketKey(ticket_key::Args),
    /// Put load on any TLS server
    Bench(Box<bench::Args>),
    /// Run a tuning experiment, and write its results and report
    Tune(tune::Args),
    /// Measure signatures, handshakes and ciphers on one core, and whether kernel TLS pays
    Speed(speed::Args),
    /// Run with hitch's flags and files
    #[command(disable_help_flag = true)]
    Hitch(DialectArgs),
    /// Run with stud's flags and files
    #[command(disable_help_flag = true)]
    Stud(DialectArgs),
    /// Print a hitch, stud or stunnel configuration as Ringbolt's own
    Convert(convert::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    Man,
}

#[derive(clap::Args)]
struct DialectArgs {
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    args: Vec<OsString>,
}

pub fn run() -> ExitCode {
    let mut args = std::env::args_os();
    let program = args.next().unwrap_or_default();
    let command = match Path::new(&program).file_name().and_then(|name| name.to_str()) {
        Some("hitch") => Command::Hitch(DialectArgs { args: args.collect() }),
        Some("stud") => Command::Stud(DialectArgs { args: args.collect() }),
        _ => match Command::try_parse() {
            Ok(command) => command,
            Err(error) if error.use_stderr() && mentions_pin(&error.to_string()) => {
                let _ = write!(io::stderr(), "{}", without_pins(&error.to_string()));
                return ExitCode::from(2);
            }
            Err(error) => error.exit(),
        },
    };
    let done = match command {
        Command::Serve(args) => serve::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Status(args) => control::status(&args),
        Command::Connections(args) => control::connections(&args),
        Command::Close(args) => control::close(&args),
        Command::Reload(server) => control::reload(&server),
        Command::Upgrade(server) => control::upgrade(&server),
        Command::Backend(args) => control::backend(args),
        Command::Doctor(args) => doctor::run(&args),
        Command::TicketKey(args) => ticket_key::run(&args),
        Command::Bench(args) => bench::run(*args),
        Command::Tune(args) => tune::run(args),
        Command::Speed(args) => speed::run(args),
        Command::Hitch(dialect) => return hitch::run("hitch", dialect.args),
        Command::Stud(dialect) => return stud::run("stud", dialect.args),
        Command::Convert(args) => convert::run(args),
        Command::Completions { shell } => completions(shell),
        Command::Man => manual(),
    };
    let Err(error) = done else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "ringbolt: {}", without_pins(&format!("{error:#}")));
    ExitCode::FAILURE
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "ringbolt", &mut script);
    print(&String::from_utf8(script)?)
}

/// Renders one manual page, with a section for each command.
fn manual() -> Result<()> {
    let mut command = Command::command().disable_help_subcommand(true);
    let mut page = Vec::new();
    command.build();
    let top = clap_mangen::Man::new(command.clone());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    for command in command.get_subcommands() {
        let mut options = Vec::new();
        clap_mangen::Man::new(command.clone()).render_options_section(&mut options)?;
        let options = String::from_utf8(options)?.replace(".SH OPTIONS\n", "");
        writeln!(
            page,
            ".SH RINGBOLT {}\n{}\n{options}",
            command.get_name().to_uppercase(),
            command.get_about().unwrap_or_default()
        )?;
    }
    print(&String::from_utf8(page)?)
}
