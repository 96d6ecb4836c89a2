//! Prometheus metrics. No label takes its value from a user's object.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
};

use kube::runtime::reflector::Store;
use prometheus::{
    HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Registry, TextEncoder,
    core::Collector, histogram_opts, opts,
};

use crate::resources::job::CollectiveJob;

const STATES: [&str; 9] = [
    "Pending",
    "Suspended",
    "Running",
    "Regrouping",
    "Stalled",
    "Disconnected",
    "Ending",
    "Complete",
    "Failed",
];

pub struct Metrics {
    pub leader: IntGauge,
    pub epochs: IntCounter,
    pub verdicts: IntCounter,
    pub registrations: IntCounterVec,
    pub injections: IntCounterVec,
    reconciles: HistogramVec,
    errors: IntCounterVec,
    jobs: IntGaugeVec,
    store: OnceLock<Store<CollectiveJob>>,
    registry: Registry,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        fn add<C: Collector + Clone + 'static>(
            registry: &Registry,
            made: prometheus::Result<C>,
        ) -> prometheus::Result<C> {
            let collector = made?;
            registry.register(Box::new(collector.clone()))?;
            Ok(collector)
        }
        let registry = Registry::new_custom(Some("paceline_operator".into()), None)?;
        let by = |label, name: &str, help: &str| {
            add(&registry, IntCounterVec::new(opts!(name, help), &[label]))
        };
        let durations =
            histogram_opts!("reconcile_duration_seconds", "The duration of one reconcile");
        Ok(Self {
            leader: add(&registry, IntGauge::new("leader", "1 if this replica is the leader"))?,
            epochs: add(
                &registry,
                IntCounter::new("epochs_total", "Membership epochs that began"),
            )?,
            verdicts: add(
                &registry,
                IntCounter::new("verdicts_total", "Membership epochs in which calls failed"),
            )?,
            registrations: by("result", "registrations_total", "Sidecars that tried to register")?,
            injections: by("result", "injections_total", "Jobs that the webhook reviewed")?,
            errors: by("kind", "reconcile_errors_total", "Reconciles that failed")?,
            reconciles: add(&registry, HistogramVec::new(durations, &["kind"]))?,
            jobs: add(
                &registry,
                IntGaugeVec::new(opts!("jobs", "CollectiveJobs in each state"), &["state"]),
            )?,
            store: OnceLock::new(),
            registry,
        })
    }

    pub fn count_jobs_in(&self, store: Store<CollectiveJob>) {
        self.store.get_or_init(|| store);
    }

    pub async fn measure<T, E>(
        self: Arc<Self>,
        kind: Cow<'static, str>,
        reconcile: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let _timer = self.reconciles.with_label_values(&[&kind]).start_timer();
        let result = reconcile.await;
        self.errors.with_label_values(&[&kind]).inc_by(result.is_err().into());
        result
    }

    pub fn text(&self) -> String {
        if let Some(store) = self.store.get() {
            for state in STATES {
                let jobs = store.state_filter(|job| {
                    job.status.as_ref().is_some_and(|status| status.state == state)
                });
                self.jobs.with_label_values(&[state]).set(jobs.len() as i64);
            }
        }
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}
