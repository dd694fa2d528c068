//! `ringbolt bench` puts load on any TLS server, and prints what it measured. Its JSON output is a released format.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use ::http::Uri;
use anyhow::{Context, anyhow, ensure};
use indicatif::{ProgressBar, ProgressState, ProgressStyle};
use serde::Serialize;

use crate::config::{Cipher, Group, Version};
use crate::lab::load::ramp::{self, Ramp};
use crate::lab::load::{
    self, CipherChoice, Failure, HttpVersion, Offer, Pace, Plan, Resume, RunControl, Size, Summary, Trust, url,
};
use crate::lab::{process, report};

const JSON_FORMAT: u32 = 1;
/// Chromium lists these groups, and sends key shares for the first two.
const BROWSER_GROUPS: [Group; 4] = [Group::X25519MlKem768, Group::X25519, Group::P256, Group::P384];

#[derive(clap::Args)]
pub struct Args {
    /// What to request, such as https://localhost:8443/. `{size}` in the path stands for --size in bytes
    #[arg(value_parser = url::parse)]
    url: Uri,
    /// Start this many requests a second whatever the server does (an open loop)
    #[arg(long, value_parser = parse_rate)]
    rate: Option<f64>,
    /// Find the highest rate with a mean response under 100 ms and under 0.1% lost
    #[arg(long, conflicts_with = "rate")]
    ramp: bool,
    /// How long to run; with --ramp, each step [default: 10s, or 3s a step]
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Requests under way at once [default: 32; with --rate or --ramp, up to 4096]
    #[arg(long)]
    clients: Option<NonZeroUsize>,
    /// [default: one for each CPU]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// A request is lost if it has not ended this long after it was due
    #[arg(long, value_parser = parse_duration, default_value = "5s")]
    timeout: Duration,
    /// Send request after request on each connection
    #[arg(long)]
    keep_alive: bool,
    /// The version of HTTP
    #[arg(long, value_enum, value_name = "VERSION", default_value = "auto")]
    http: HttpVersion,
    /// Requests that share one connection at once; more than 1 needs --http 2 or 3, and --keep-alive

    #[arg(long, value_name = "COUNT", default_value = "1")]
    streams: NonZeroUsize,
    /// POST a body of this size with each request, such as 1MiB
    #[arg(long, value_name = "SIZE", default_value = "0")]
    upload: Size,
    /// Connections in each TLS session: one full handshake, then resumptions
    #[arg(long, default_value = "1")]
    per_session: NonZeroU64,
    /// How sessions are resumed
    #[arg(long, value_enum, default_value = "tickets")]
    resume: Resume,
    /// The size of each reply's body, such as 1KiB; any other is a failure
    #[arg(long)]
    size: Option<Size>,
    /// Offer only this version: 1.2 or 1.3
    #[arg(long, value_name = "VERSION")]
    tls: Option<Version>,
    /// Offer only aes128, aes256, chacha20, or one suite by its name
    #[arg(long)]
    cipher: Option<CipherChoice>,
    /// The key exchange groups to list, in order [default: X25519MLKEM768,X25519,P-256,P-384]
    #[arg(long, value_delimiter = ',')]
    group: Vec<Group>,
    /// The listed groups that get a key share [default: X25519MLKEM768 if it is listed, and the first other one]
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    key_shares: Vec<Group>,
    /// Meanwhile keep this many connections open, idle after one reply
    #[arg(long, value_name = "COUNT", default_value = "0")]
    hold: usize,
    /// Meanwhile keep this many connections open that stop reading their reply
    #[arg(long, value_name = "COUNT", default_value = "0")]
    stall: usize,
    /// Connect from these addresses in turn, for more ports than one address has
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    source: Vec<IpAddr>,
    /// Connect here instead of to the URL's host, which is still the name that is sent
    #[arg(long, value_name = "ADDRESS:PORT")]
    connect: Option<SocketAddr>,
    /// Trust the certificates in this PEM file instead of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Accept any certificate
    #[arg(long, short = 'k', conflicts_with = "ca")]
    insecure: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Output<'a> {
    format: u32,
    #[serde(flatten)]
    summary: &'a Summary,
    held: usize,
    held_closed: usize,
    capacity: Option<f64>,
    steps: &'a [Summary],
}

pub fn run(args: Args) -> anyhow::Result<()> {
    process::raise_descriptor_limit();
    let control = Arc::new(RunControl::new(process::catch_interruptions()?));
    let plan = first_plan_that_works(&args, &control)?;
    let held = [load::hold(&plan, args.hold, false, &control)?, load::hold(&plan, args.stall, true, &control)?];

    let progress = progress_line(Arc::downgrade(&control));
    let measured = measure(&args, &plan, &control, &progress);
    progress.finish_and_clear();
    let steps = measured?;

    let best = ramp::capacity(&steps).filter(|_| args.ramp);
    let is_cut_short = control.is_stopped() || steps.iter().all(ramp::is_sustained);
    let capacity = best.as_ref().filter(|_| !is_cut_short);
    let summary = best.as_ref().or(steps.first()).context("interrupted before anything was measured")?;
    let output = Output {
        format: JSON_FORMAT,
        summary,
        held: args.hold + args.stall,
        held_closed: held.iter().map(load::HeldConnections::closed).sum(),
        capacity: capacity.map(|step| step.tps),
        steps: if args.ramp { &steps } else { &[] },
    };
    let text = if args.json { serde_json::to_string(&output)? } else { describe(&output) };
    writeln!(io::stdout(), "{text}").context("cannot print the result")?;
    ensure!(summary.completed > 0, "no request succeeded");
    ensure!(!args.ramp || best.is_some(), "no step had a mean response under 100 ms and under 0.1% lost");
    ensure!(!args.ramp || !is_cut_short, "the ramp ended early: the capacity is at least {:.0} a second", summary.tps);
    Ok(())
}

/// Tries each address in turn, because a name such as `localhost` can have one where nothing listens.
fn first_plan_that_works(args: &Args, control: &RunControl) -> anyhow::Result<Plan> {
    let host = url::host(&args.url);
    ensure!(args.size.is_some() || !url::needs_size(&args.url), "the URL has {{size}} in it: set --size");
    let addresses = match args.connect {
        Some(address) => vec![address],
        None => {
            (host, url::port(&args.url)).to_socket_addrs().with_context(|| format!("cannot look up {host}"))?.collect()
        }
    };
    let fits_sources = |address: &SocketAddr| args.source.iter().all(|source| source.is_ipv4() == address.is_ipv4());
    let mut problems = Vec::new();
    let mut hint = "";
    for address in addresses.into_iter().filter(fits_sources) {
        let plan = plan(args, address)?;
        match load::try_once(&plan, control) {
            Ok(()) => return Ok(plan),
            Err(error) => {
                if error.downcast_ref().is_some_and(Failure::is_invalid_certificate) {
                    hint = " (trust it with --ca FILE, or pass --insecure)";
                } else if args.http == HttpVersion::Auto && matches!(error.downcast_ref(), Some(Failure::Http2(_))) {
                    hint = " (the server chose HTTP/2; --http 1.1 does not offer it)";
                }
                problems.push(format!("{address}: {error:#}"));
            }
        }
    }
    ensure!(!problems.is_empty(), "{host} has no address of the same family as every --source");
    let problems = problems.join("; ");
    Err(anyhow!("the first request failed: {problems}{hint}"))
}

fn plan(args: &Args, address: SocketAddr) -> anyhow::Result<Plan> {
    let version = args.tls.or((args.resume == Resume::Ids).then_some(Version::Tls12));
    ensure!(args.resume != Resume::Ids || version == Some(Version::Tls12), "TLS 1.3 has no session ids: use --tls 1.2");
    let streams = args.streams.get();
    ensure!(
        streams == 1 || (matches!(args.http, HttpVersion::Http2 | HttpVersion::Http3) && args.keep_alive),
        "--streams needs --http 2 or 3, and --keep-alive"
    );
    if args.http == HttpVersion::Http3 {
        ensure!(url::is_https(&args.url) && version != Some(Version::Tls12), "--http 3 needs an https URL and TLS 1.3");
        ensure!(args.per_session.get() == 1, "--http 3 resumes no session: remove --per-session");
    }
    ensure!(streams <= load::MAX_STREAMS, "--streams can be at most {}", load::MAX_STREAMS);
    ensure!(args.upload.0 <= load::MAX_UPLOAD.0, "--upload can be at most {}", load::MAX_UPLOAD);
    let is_browser = args.group.is_empty();
    let ciphers = args.cipher.as_ref().map_or(&Cipher::ALL[..], |choice| &choice.0);
    let offered = |candidate: &Version| {
        version.is_none_or(|only| only == *candidate) && ciphers.iter().any(|cipher| cipher.version == *candidate)
    };
    let offer = Offer {
        versions: &Version::ALL.into_iter().filter(offered).collect::<Vec<_>>(),
        ciphers,
        groups: if is_browser { &BROWSER_GROUPS } else { &args.group },
        key_shares: if is_browser && args.key_shares.is_empty() { &BROWSER_GROUPS[..2] } else { &args.key_shares },
        trust: match &args.ca {
            Some(path) => Trust::Authorities(path),
            None if args.insecure => Trust::Anyone,
            None => Trust::System,
        },
    };
    Ok(Plan {
        address,
        url: args.url.clone(),
        tls: url::is_https(&args.url).then(|| offer.to(url::host(&args.url))).transpose()?,
        per_session: args.per_session.get(),
        sessions: Default::default(),
        resume: args.resume,
        keep_alive: args.keep_alive,
        http: args.http,
        streams,
        upload: args.upload,
        size: args.size,
        timeout: args.timeout,
        read_rate: None,
        threads: args.threads.or(thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get),
        sources: args.source.clone(),
    })
}

fn measure(args: &Args, plan: &Plan, control: &RunControl, progress: &ProgressBar) -> anyhow::Result<Vec<Summary>> {
    let clients = |default| args.clients.map_or(default, NonZeroUsize::get);
    let duration = args.duration.unwrap_or(Duration::from_secs(if args.ramp { 3 } else { 10 }));
    let run = |pace| {
        progress.set_message(match pace {
            Pace::Open { rate, .. } => format!("at {} a second", report::figure(rate)),
            _ => format!("of {}", humantime::format_duration(duration)),
        });
        load::run(plan, pace, duration, control)
    };
    match args.rate {
        _ if args.ramp => Ramp { step: duration, clients: clients(load::OPEN_CLIENTS), refinements: 3 }
            .find_capacity(plan, control, run),
        Some(rate) => Ok(vec![run(Pace::Open { rate, clients: clients(load::OPEN_CLIENTS) })?]),
        None => Ok(vec![run(Pace::Closed { clients: clients(load::CLOSED_CLIENTS) })?]),
    }
}

/// The progress line is drawn only on a terminal.
fn progress_line(control: Weak<RunControl>) -> ProgressBar {
    let counts = move |_: &ProgressState, line: &mut dyn std::fmt::Write| {
        let Some(control) = control.upgrade() else { return };
        let [completed, failed] = [&control.completed, &control.failed].map(|count| count.load(Ordering::Relaxed));
        let _ = write!(line, "{completed} completed, {failed} failed");
    };
    let style = ProgressStyle::with_template("{spinner} {elapsed} {msg}: {counts}").expect("the template is valid");
    let progress = ProgressBar::new_spinner().with_style(style.with_key("counts", counts));
    progress.enable_steady_tick(Duration::from_millis(200));
    progress
}

fn describe(output: &Output) -> String {
    let mut lines = report::text::steps(output.steps);
    lines.extend(output.capacity.map(|tps| format!("capacity     {} a second, at this step:", report::figure(tps))));
    lines.extend(report::text::summary(output.summary));
    if output.held > 0 {
        lines.push(format!("held         {}, of which the server closed {}", output.held, output.held_closed));
    }
    if output.summary.client_limited {
        lines.push("The load generator was itself the bottleneck, so the server may do more.".into());
        lines.push("Give it more --threads, or CPUs or a machine of its own.".into());
    } else if output.summary.all_clients_busy {
        lines.push("Requests had to wait for a free client. Unless the server was saturated, raise --clients.".into());
    }
    lines.join("\n")
}

fn parse_rate(text: &str) -> Result<f64, String> {
    let rate = text.parse().ok().filter(|rate| *rate > 0.0 && *rate <= 1e9);
    rate.ok_or_else(|| "give a number of requests a second, above zero".into())
}

/// A bare number is seconds.
pub(super) fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or(humantime::parse_duration(text).ok()).filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| "give a time above zero, such as 500ms, 10s or 2m".into())
}
