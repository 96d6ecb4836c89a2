//! The labels, annotations and other names by which the operator's parts recognise an object.

/// The label with which an Indexed Job asks the webhook for the sidecar.
pub const INJECT_LABEL: &str = "paceline.dev/inject";
/// The label on every Job and pod that has the sidecar. The operator watches no others.
pub const SIDECAR_LABEL: &str = "paceline.dev/sidecar";
/// The annotation on a pod that names its training container.
pub const TRAINER_ANNOTATION: &str = "paceline.dev/trainer";
/// The audience of the sidecar's service account token, so that only the coordinator accepts it.
pub const TOKEN_AUDIENCE: &str = "paceline.dev/coordinator";
/// The annotation on a pod that tells its sidecar the coordinator's key and address.
pub const CONTACT_ANNOTATION: &str = "paceline.dev/coordinator";
/// The label on the pods that a job's disruption budget counts. Its value is the Job's UID.
pub const HOLDER_LABEL: &str = "paceline.dev/holds-state";
/// The name of the sidecar's container.
pub const SIDECAR_CONTAINER: &str = "paceline";
