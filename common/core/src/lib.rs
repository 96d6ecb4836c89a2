//! What Paceline computes, apart from how bytes travel: element types, reduction kernels,
//! groupings, array layouts and schedules. Nothing here does I/O.

mod array;
mod copy;
mod dtype;
mod error;
mod finite;
mod grouping;
mod ids;
mod layout;
mod op;
mod reduce;
pub mod schedule;
mod stripes;

pub use array::{ArraySpec, Element, MAX_AXES, Shape};
pub use copy::copy;
pub use dtype::{DType, Scalar};
pub use error::{Invalid, list};
pub use finite::is_finite;
pub use grouping::{
    Grouping, NamedGrouping, Progression, check_group_names, check_groups, unit_pods,
};
pub use half::{bf16, f16};
pub use ids::{PodIndex, Rank, RankSet};
pub use layout::Layout;
pub use num_complex::{Complex32, Complex64};
pub use op::{Compression, Method, Op};
pub use reduce::Reduction;
pub use stripes::Stripes;
