//! Lays out a server's answers for a terminal. Names may come from clients, so control characters are escaped.

use std::time::Duration;

use indicatif::HumanBytes;

use crate::admin::control::connections::Listing;
use crate::admin::snapshot::{BackendState, BackendStatus, LastReload, Snapshot};

/// A longer table would push the rest of the status off the screen.
const MAX_ROWS: usize = 20;

pub fn status(snapshot: &Snapshot) -> String {
    let Snapshot { version, pid, shards, connections_open, layout, .. } = snapshot;
    let state = if snapshot.ready { "serving" } else { "draining" };
    let uptime = age(snapshot.uptime_seconds);
    let kernel_tls = match &layout.kernel_tls.lack {
        Some(lack) if layout.kernel_tls.mode != "off" => format!("{}, but not in use: {lack}", layout.kernel_tls.mode),
        _ => layout.kernel_tls.mode.clone(),
    };
    let reload = match &snapshot.last_reload {
        None => "none".into(),
        Some(LastReload { time, error: None, .. }) => format!("succeeded at {time}"),
        Some(LastReload { time, error: Some(error), .. }) => format!("FAILED as of {time}: {error}"),
    };
    let draining: String = snapshot
        .old_processes
        .iter()
        .map(|old| format!("             {} of them in old process {}\n", old.connections_open, old.pid))
        .collect();
    let summary = format!(
        "ringbolt {version} is {state} (pid {pid}, up {uptime}, shards: {shards})\n\
         Connections  {connections_open}\n{draining}Kernel TLS   {kernel_tls}\nLast reload  {reload}\n"
    );

    let mut routes = Vec::new();
    for listener in &layout.listeners {
        let address = format!("{}{}", listener.address, if listener.http3 { " (HTTP/3 too)" } else { "" });
        routes.push([address, "-".into(), listener.target.clone()]);
        routes.extend(listener.routes.iter().map(|route| [String::new(), route.route.clone(), route.target.clone()]));
    }
    let mut backends: Vec<_> = snapshot.backends.iter().collect();
    backends.sort_by_key(|backend| backend.state == BackendState::Up);
    let backends = backends.iter().map(|backend| {
        let state = match backend.state {
            BackendState::Up => "up",
            BackendState::Down => "DOWN",
            BackendState::Drained => "drained",
            BackendState::Removed => "removed",
        };
        [
            backend.address.clone(),
            state.into(),
            backend.connections_open.to_string(),
            why_down(backend).unwrap_or_default(),
        ]
    });
    let certificates = snapshot.certificates.iter().map(|certificate| {
        let names = match &certificate.names[..] {
            [first, _, _, _, ..] => format!("{first} and {} more", certificate.names.len() - 1),
            names => names.join(", "),
        };
        [names, certificate.not_after.clone(), certificate.key.clone(), certificate.file.clone()]
    });
    let refusals = snapshot.refusals.iter().filter(|(_, count)| **count > 0);
    [
        summary,
        section(["LISTENER", "ROUTE", "TARGET"], routes),
        section(["BACKEND", "STATE", "OPEN", "WHY"], backends.collect()),
        section(["REFUSED", "COUNT"], refusals.map(|(reason, count)| [reason.clone(), count.to_string()]).collect()),
        section(["CERTIFICATE", "EXPIRES", "KEY", "FILE"], certificates.collect()),
    ]
    .concat()
}

fn why_down(backend: &BackendStatus) -> Option<String> {
    let mut routes = backend.routes.iter().filter(|(_, is_up)| !**is_up).map(|(route, _)| route);
    let (first, more) = (routes.next()?, routes.count());
    let more = if more > 0 { format!(" and {more} more") } else { String::new() };
    Some(format!("down for {first}{more}: {}", backend.reason.as_ref()?))
}

pub fn connections(listing: &Listing) -> String {
    let or_dash = |text: &Option<String>| text.clone().filter(|text| !text.is_empty()).unwrap_or_else(|| "-".into());
    let rows = listing.connections.iter().map(|row| {
        [
            row.client.to_string(),
            or_dash(&row.name),
            or_dash(&row.route),
            or_dash(&row.backend),
            if row.http3 { format!("{} (HTTP/3)", row.stage) } else { row.stage.clone() },
            age(row.age_seconds as u64),
            HumanBytes(row.bytes_in).to_string(),
            HumanBytes(row.bytes_out).to_string(),
            if row.kernel_tls { "yes" } else { "no" }.into(),
        ]
    });
    let mut text = table(["CLIENT", "NAME", "ROUTE", "BACKEND", "STAGE", "AGE", "IN", "OUT", "KTLS"], rows.collect());
    if listing.matched > listing.connections.len() {
        let shown = listing.connections.len();
        text += &format!("These are the oldest {shown} of {}. Use a filter, or --limit.\n", listing.matched);
    }
    if listing.in_old_processes > 0 {
        text += &format!("Not listed, because they are still in old processes: {}\n", listing.in_old_processes);
    }
    text
}

pub fn closed(listing: &Listing) -> String {
    let old = match listing.in_old_processes {
        0 => String::new(),
        count => format!("Not looked at, because they are still in old processes: {count}\n"),
    };
    format!("Connections closed: {}\n{old}", listing.matched)
}

/// Gives the two largest units.
fn age(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string().split(' ').take(2).collect()
}

fn section<const N: usize>(titles: [&str; N], mut rows: Vec<[String; N]>) -> String {
    let rest = match rows.len() {
        0 => return String::new(),
        1..=MAX_ROWS => String::new(),
        count => format!("and {} more, which --json lists\n", count - MAX_ROWS),
    };
    rows.truncate(MAX_ROWS);
    format!("\n{}{rest}", table(titles, rows))
}

fn table<const N: usize>(titles: [&str; N], rows: Vec<[String; N]>) -> String {
    let escaped = rows.into_iter().map(|row| row.map(|cell| cell.escape_debug().to_string()));
    let rows: Vec<_> = std::iter::once(titles.map(String::from)).chain(escaped).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}
