//! The log: one line of `key=value` pairs for each event, on standard error.

use std::fmt;

use tracing::{Event, Subscriber, field::Field, level_filters::LevelFilter};
use tracing_subscriber::{
    fmt::{
        FmtContext, FormatEvent, FormatFields,
        format::Writer,
        time::{FormatTime, SystemTime},
    },
    registry::LookupSpan,
};

pub fn init(level: LevelFilter) {
    tracing_subscriber::fmt()
        .event_format(Pairs)
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .init();
}

struct Pairs;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for Pairs
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        write!(line, "time=")?;
        SystemTime.format_time(&mut line)?;
        let level = event.metadata().level().as_str().to_ascii_lowercase();
        let mut result = write!(line, " level={level}{}", paceline_sidecar::log_fields());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let text = format!("{value:?}");
            // Strings come quoted already.
            let is_bare = text.starts_with('"') || text.bytes().all(|byte| byte.is_ascii_graphic());
            let text = if is_bare && !text.contains('\n') { text } else { format!("{text:?}") };
            result = result.and(write!(line, " {field}={text}"));
        });
        result.and(writeln!(line))
    }
}
