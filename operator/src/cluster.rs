//! The leader's access to Kubernetes: caches of the objects that it watches, and Events.

use std::{fmt::Debug, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, TryStreamExt};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        batch::v1::Job,
        core::v1::{ObjectReference, Pod},
    },
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        WatchStreamExt,
        events::{Event, EventType, Recorder},
        reflector::{self, ObjectRef, Store},
        watcher,
    },
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::resources::{
    job::CollectiveJob,
    observe,
    world::{self, Part},
};

/// The longest delay before a requeue. kube's timers reach only about two years ahead.
pub const LONGEST_WAIT: Duration = Duration::from_hours(24);
/// The API server's limit on the note of an Event.
const NOTE_BYTES: usize = 1024;

pub struct Cluster {
    pub client: Client,
    pub recorder: Recorder,
    pub collectives: Store<CollectiveJob>,
    pub jobs: Store<Job>,
    pub pods: Store<Pod>,
}

impl Cluster {
    /// The API for objects in the same namespace as `object`.
    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        &self,
        object: &impl Resource,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), &object.namespace().unwrap_or_default())
    }

    fn parts_of(&self, job: &Job) -> Vec<Arc<Job>> {
        match Part::of(job) {
            Some(_) => self.jobs.state_filter(|other| world::are_parts_of_one(job, other)),
            None => Vec::new(),
        }
    }

    /// The Job itself, or the one that stands for all Jobs of its world, if that exists yet.
    pub fn world_of(&self, job: Arc<Job>) -> Option<Arc<Job>> {
        match Part::of(&job) {
            Some(_) => world::join(&self.parts_of(&job)).map(Arc::new),
            None => Some(job),
        }
    }

    /// Applies a merge patch. An object that has gone needs none.
    pub async fn patch<K>(&self, object: &K, patch: Value) -> kube::Result<()>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
            + Clone
            + Debug
            + DeserializeOwned,
    {
        let (api, patch) = (self.api::<K>(object), Patch::Merge(patch));
        match api.patch(&object.name_any(), &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            result => result.map(drop),
        }
    }

    /// The world's pods, in index order. Pods that are still terminating after their grace period
    /// are left out, since a pod on a dead node stays in that state for ever.
    pub fn pods_of(&self, job: &Job) -> Vec<Arc<Pod>> {
        let parts = self.parts_of(job);
        let is_own = |pod: &Pod| {
            observe::is_owned_by(pod, job)
                || parts.iter().any(|part| observe::is_owned_by(pod, &**part))
        };
        let mut pods = self.pods.state_filter(|pod| {
            pod.metadata.namespace == job.metadata.namespace
                && is_own(pod)
                && observe::time_left(pod) != Some(Duration::ZERO)
        });
        pods.sort_by_cached_key(|pod| (observe::index(pod), pod.name_any()));
        pods
    }

    pub fn owner_of(&self, job: &Job) -> Option<Arc<CollectiveJob>> {
        self.collectives
            .get(&owner::<CollectiveJob>(job)?)
            .filter(|owner| observe::is_owned_by(job, &**owner))
    }

    /// Events with the same reason and action count as repeats of the first, whatever their note.
    pub async fn publish_event(
        &self,
        about: &ObjectReference,
        type_: EventType,
        reason: &str,
        action: String,
        note: &str,
    ) {
        tracing::info!(namespace = about.namespace, job = about.name, reason, ?note);
        let note = Some(note[..note.floor_char_boundary(NOTE_BYTES)].to_owned());
        let event = Event { type_, reason: reason.into(), note, action, secondary: None };
        if let Err(error) = self.recorder.publish(&event, about).await {
            tracing::warn!(%error, "cannot publish an Event");
        }
    }
}

pub fn owner<K: Resource<DynamicType = ()>>(object: &impl Resource) -> Option<ObjectRef<K>> {
    Some(ObjectRef::new(&observe::controller::<K>(object)?.name).within(&object.namespace()?))
}

/// Returns a cache of objects and the stream that fills it. The stream yields each object that has
/// changed or been deleted. `trim` converts what the watch delivers, and drops the unused fields.
pub fn cache<W, K>(
    client: &Client,
    labels: &str,
    trim: fn(W) -> K,
) -> (Store<K>, impl Stream<Item = Arc<K>> + use<W, K>)
where
    W: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    K: Resource<DynamicType = ()> + Clone + 'static,
{
    let (store, mut writer) = reflector::store();
    let reader = store.clone();
    let events = watcher(
        Api::<W>::all(client.clone()),
        watcher::Config::default().labels(labels).page_size(100),
    )
    .default_backoff()
    .modify(|object| object.meta_mut().managed_fields = None)
    .map_ok(move |event| match event {
        watcher::Event::Apply(object) => watcher::Event::Apply(trim(object)),
        watcher::Event::Delete(object) => watcher::Event::Delete(trim(object)),
        watcher::Event::InitApply(object) => watcher::Event::InitApply(trim(object)),
        watcher::Event::Init => watcher::Event::Init,
        watcher::Event::InitDone => watcher::Event::InitDone,
    })
    .inspect_err(
        |error| tracing::warn!(%error, kind = %K::kind(&()), "a watch failed; trying again"),
    )
    .filter_map(|event| std::future::ready(event.ok()));
    let touched = events.flat_map(move |event| {
        // Objects that were deleted while the watch was broken show only by their absence.
        let before =
            if matches!(event, watcher::Event::InitDone) { reader.state() } else { Vec::new() };
        writer.apply_watcher_event(&event);
        futures_util::stream::iter(match event {
            watcher::Event::Apply(object) | watcher::Event::Delete(object) => {
                vec![Arc::new(object)]
            }
            watcher::Event::InitDone => [before, reader.state()].concat(),
            watcher::Event::Init | watcher::Event::InitApply(_) => Vec::new(),
        })
    });
    (store, touched)
}
