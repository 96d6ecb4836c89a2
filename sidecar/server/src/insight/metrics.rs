//! Prometheus metrics, made from a snapshot at each scrape, so that a call pays nothing for them.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
    routing::get,
};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use paceline_core::Rank;
use paceline_engine::Totals;
use prometheus::{CounterVec, GaugeVec, Registry, TEXT_FORMAT, TextEncoder, opts};
use tokio::{net::TcpListener, task::JoinSet, time};

use super::{
    links, starvation,
    survey::{Insight, lock},
};
use crate::command::Snapshot;

/// Only this many of a pod's links get a series, so that the count stays linear in the job's size.
const LINKS: usize = 4;
/// The most ranks that get a series for each cause of lateness.
const LATE_RANKS: usize = 8;
const SCRAPERS: usize = 16;
const SCRAPE_TIME: Duration = Duration::from_secs(10);

struct Page(Registry);

impl Page {
    /// A name that ends in `_total` is a counter's. A metric has one label, or none for `""`.
    fn add(
        &self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl IntoIterator<Item = (String, f64)>,
    ) -> prometheus::Result<()> {
        let count = usize::from(!label.is_empty());
        let options = opts!(format!("paceline_{name}"), help);
        let labels = &[label][..count];
        if name.ends_with("_total") {
            let metric = CounterVec::new(options, labels)?;
            for (of, value) in samples {
                metric.with_label_values(&[of][..count]).inc_by(value);
            }
            return self.0.register(Box::new(metric));
        }
        let metric = GaugeVec::new(options, labels)?;
        for (of, value) in samples {
            metric.with_label_values(&[of][..count]).set(value);
        }
        self.0.register(Box::new(metric))
    }
}

impl Insight {
    pub async fn metrics(&self) -> Response {
        let text = self.page(self.snapshot().await).unwrap_or_else(|error| format!("# {error}\n"));
        ([(CONTENT_TYPE, TEXT_FORMAT)], text).into_response()
    }

    fn page(&self, Snapshot { state, totals, epochs, .. }: Snapshot) -> prometheus::Result<String> {
        let page = Page(Registry::new());
        let by_call = |name, help, value: fn(&Totals) -> f64| {
            page.add(
                name,
                help,
                "call",
                totals.iter().map(|totals| (totals.name.into(), value(totals))),
            )
        };
        by_call("calls_total", "Calls of this pod's ranks that have ended", |of| of.calls as f64)?;
        by_call("call_failures_total", "Calls that ended with an error", |of| of.failures as f64)?;
        by_call("call_bytes_total", "The size of the arrays of calls that succeeded", |of| {
            of.bytes as f64
        })?;
        by_call(
            "call_waiting_seconds_total",
            "Time in which calls waited for other ranks",
            |of| of.waiting.as_secs_f64(),
        )?;
        by_call("call_moving_seconds_total", "Time in which calls moved data", |of| {
            of.moving.as_secs_f64()
        })?;

        let one = |name, help, value: f64| page.add(name, help, "", [(String::new(), value)]);
        let ages = state.ranks.iter().flat_map(|rank| &rank.open).filter(|open| open.seq.is_some());
        one(
            "oldest_collective_age_seconds",
            "How long the oldest unfinished collective has been running",
            ages.fold(0.0, |age, open| open.seconds.max(age)),
        )?;
        one("epoch", "The membership epoch that this pod is in, or 0", state.epoch.0 as f64)?;
        one("epochs_total", "Membership epochs that this pod has been in", epochs.0 as f64)?;
        one("verdicts_total", "Membership epochs in which calls failed", epochs.1 as f64)?;

        let worst = || state.links.iter().filter(|link| link.failure.is_none()).take(LINKS);
        let rtts =
            worst().filter_map(|link| Some((link.to.to_string(), links::rtt_seconds(link)?)));
        page.add(
            "link_rtt_seconds",
            "The shortest round-trip time seen recently to the pod with this index",
            "peer",
            rtts,
        )?;
        let losses = worst().map(|link| (link.to.to_string(), links::loss(link)));
        page.add(
            "link_loss_ratio",
            "The share of recent packets to the pod with this index that the network steadily lost",
            "peer",
            losses,
        )?;

        one(
            "sidecar_starved_ratio",
            "The share of the last seconds in which the sidecar waited for a core",
            starvation::share(&state.starved_ms, 0),
        )?;

        let watched = lock(&self.watched);
        one(
            "stragglers",
            "Ranks that keep arriving late at collectives; only the first pod reports them",
            watched.stragglers.len() as f64,
        )?;
        let costs = |ranks: &[Rank]| -> Vec<_> {
            let late = watched.ranks.iter().filter(|row| ranks.contains(&row.rank));
            late.take(LATE_RANKS).map(|row| (row.rank.to_string(), row.lateness)).collect()
        };
        page.add(
            "straggler_cost_ratio",
            "The share of the job's time that is spent waiting for this rank",
            "rank",
            costs(&watched.stragglers),
        )?;
        page.add(
            "starvation_cost_ratio",
            "The share of the job's time that is spent waiting for this rank, which lacks a core",
            "rank",
            costs(&watched.starved),
        )?;
        TextEncoder::new().encode_to_string(&page.0.gather())
    }
}

/// Serves only numbers, since anybody on the network may ask.
pub async fn serve(listener: TcpListener, insight: Arc<Insight>) {
    let router = Router::new().route("/metrics", get(async move || insight.metrics().await));
    let mut scrapes = JoinSet::new();
    loop {
        while scrapes.try_join_next().is_some() {}
        if scrapes.len() == SCRAPERS {
            scrapes.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                let stream = TokioIo::new(stream);
                let service = TowerToHyperService::new(router.clone());
                let connection =
                    http1::Builder::new().keep_alive(false).serve_connection(stream, service);
                scrapes.spawn(time::timeout(SCRAPE_TIME, connection));
            }
            Err(_) => time::sleep(Duration::from_millis(100)).await,
        }
    }
}
