//! Lists or ends open connections. A shard is asked for a batch at a time, so that it goes on serving, and only the oldest
//! matches are kept.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::admin::scrape::Status;
use crate::service::connection::Connection;
use crate::shard::{Command, OpenConnections};
use crate::telemetry::shard::Direction;
use crate::upstream::endpoint::{Endpoint, Lease};

pub const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 10_000;
const BATCH: usize = 1024;
const SHARD_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection must pass every filter that is set.
#[derive(Serialize, Deserialize)]
pub struct Query {
    /// An address, or a network such as `10.0.0.0/8`.
    pub client: Option<String>,
    pub name: Option<String>,
    pub route: Option<String>,
    pub backend: Option<String>,
    pub min_age_seconds: Option<f64>,
    pub limit: Option<usize>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    /// Connections that are still in old processes after an upgrade are only counted, whatever the filters say.
    #[serde(default)]
    pub in_old_processes: u64,
    /// This includes the connections that the limit has left out.
    pub matched: usize,
    /// The oldest comes first.
    pub connections: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub client: SocketAddr,
    pub listener: SocketAddr,
    pub name: Option<String>,
    pub route: Option<String>,
    pub backend: Option<String>,
    pub stage: String,
    pub age_seconds: f64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub kernel_tls: bool,
    #[serde(default)]
    pub http3: bool,
}

struct Search {
    query: Query,
    network: Option<IpNet>,
    /// All ages are taken at this time, so that batches can be compared.
    now: Instant,
    closes: bool,
}

pub fn list(status: &Status, query: Query) -> Result<Listing> {
    search(status, query, false)
}

/// Ends all the connections that match, and lists them.
pub fn close(status: &Status, query: Query) -> Result<Listing> {
    let has_filter = [&query.client, &query.name, &query.route, &query.backend].iter().any(|filter| filter.is_some());
    ensure!(
        has_filter || query.min_age_seconds.is_some(),
        "this would end every connection: add a filter, such as --client"
    );
    let filters = serde_json::to_string(&query)?;
    search(status, query, true)
        .inspect(|listing| log::info!("an operator closes {} connections: {filters}", listing.matched))
}

fn search(status: &Status, query: Query, closes: bool) -> Result<Listing> {
    let limit = query.limit.unwrap_or(DEFAULT_LIMIT);
    ensure!(limit <= MAX_LIMIT, "at most {MAX_LIMIT} connections can be listed: lower the limit, and use a filter");
    let network = query.client.as_deref().map(parse_network).transpose()?;
    let search = Arc::new(Search { query, network, now: Instant::now(), closes });
    let in_old_processes = status.old_processes().connections();
    let mut listing = Listing { in_old_processes, ..Listing::default() };
    for (index, shard) in status.shards.iter().enumerate() {
        let mut next = Some(0);
        while let Some(start) = next {
            let youngest = listing.connections.last().filter(|_| listing.connections.len() == limit);
            let cutoff = youngest.map(|row| row.age_seconds);
            let (sender, batches) = mpsc::channel();
            let search = search.clone();
            shard.tell(Command::Inspect(Box::new(move |open| drop(sender.send(search.batch(open, start, cutoff))))));
            let (batch, has_more) =
                batches.recv_timeout(SHARD_TIMEOUT).with_context(|| format!("shard {index} does not answer"))?;
            next = has_more.then_some(start + BATCH);
            listing.matched += batch.matched;
            listing.connections.extend(batch.connections);
            listing.connections.sort_by(|a, b| b.age_seconds.total_cmp(&a.age_seconds));
            listing.connections.truncate(limit);
        }
    }
    Ok(listing)
}

fn parse_network(text: &str) -> Result<IpNet> {
    let network = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from));
    network.with_context(|| format!("the client {text:?} is neither an IP address nor a network such as 10.0.0.0/8"))
}

fn passes(wanted: &Option<String>, found: Option<&str>) -> bool {
    wanted.as_ref().is_none_or(|wanted| found.is_some_and(|found| found.eq_ignore_ascii_case(wanted)))
}

/// The labels of a route and a backend that a connection is using.
type Destination = (Option<Arc<str>>, Option<Arc<Endpoint>>);

impl Search {
    /// Runs on the shard. Matches that are no older than `cutoff` are only counted. Also returns whether more follow.
    fn batch(&self, open: &OpenConnections, start: usize, cutoff: Option<f64>) -> (Listing, bool) {
        let mut batch = Listing::default();
        let has_more = open.visit(start..start + BATCH, |connection| {
            if self.matches(connection) {
                batch.matched += 1;
                if cutoff.is_none_or(|cutoff| self.age(connection) > cutoff) {
                    batch.connections.push(self.row(connection));
                }
                if self.closes {
                    connection.close_by_operator();
                }
            }
        });
        (batch, has_more)
    }

    fn age(&self, connection: &Connection) -> f64 {
        self.now.saturating_duration_since(connection.started).as_secs_f64()
    }

    fn matches(&self, connection: &Connection) -> bool {
        self.network.is_none_or(|network| network.contains(&connection.client.get().ip().to_canonical()))
            && self.query.min_age_seconds.is_none_or(|least| self.age(connection) >= least)
            && passes(&self.query.name, connection.name())
            && self.destination(connection).is_some()
    }

    /// An HTTP/2 connection can have requests on several routes at once. This is the first that the query asks for.
    ///
    /// A connection without a request under way has the route of its handshake.
    fn destination(&self, connection: &Connection) -> Option<Destination> {
        let slots = connection.requests.slots();
        let requests = slots.iter().flatten().map(|request| (Some(&request.route), request.backend.as_ref()));
        let relayed = connection.backend.borrow();
        let own = (connection.route.get(), relayed.as_ref().map(Lease::endpoint));
        let mut all = requests.chain(slots.iter().all(Option::is_none).then_some(own));
        let (route, backend) = all.find(|(route, backend)| {
            passes(&self.query.route, route.map(|route| &**route))
                && passes(&self.query.backend, backend.map(|backend| &*backend.label))
        })?;
        Some((route.cloned(), backend.cloned()))
    }

    fn row(&self, connection: &Connection) -> Row {
        let (route, backend) = self.destination(connection).unwrap_or_default();
        Row {
            client: connection.client.get(),
            listener: connection.settings.listener,
            name: connection.name().map(Into::into),
            route: route.map(|route| route.to_string()),
            backend: backend.map(|backend| backend.label.clone()),
            stage: connection.stage.get().name().into(),
            age_seconds: self.age(connection),
            bytes_in: connection.bytes(Direction::In),
            bytes_out: connection.bytes(Direction::Out),
            kernel_tls: connection.is_offloaded(),
            http3: connection.is_quic,
        }
    }
}
