//! Gives each route of the catalogue its handler.

use axum::{
    Json, Router,
    extract::State,
    http::{Method, StatusCode, Uri},
    routing::{MethodRouter, get, post},
};

use super::{
    Frontend, Problem, calls,
    catalogue::{ROUTES, Route},
    openapi, upgrade,
};

pub fn router(frontend: Frontend) -> Router {
    ROUTES
        .into_iter()
        .fold(Router::new(), |router, (route, path, _)| router.route(path, handler(route)))
        .fallback(async |uri: Uri| {
            no_route(StatusCode::NOT_FOUND, format!("there is no {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            no_route(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} does not take {method}", uri.path()),
            )
        })
        .with_state(frontend)
}

fn handler(route: Route) -> MethodRouter<Frontend> {
    match route {
        Route::Own => get(calls::describe_self),
        Route::Calls => post(calls::call),
        Route::Status => {
            get(async |State(frontend): State<Frontend>| Json(frontend.insight.status().await))
        }
        Route::Trace => {
            get(async |State(frontend): State<Frontend>| Json(frontend.insight.trace().await))
        }
        Route::Metrics => {
            get(async |State(frontend): State<Frontend>| frontend.insight.metrics().await)
        }
        Route::Session => get(upgrade::to_session),
        Route::Document => get(async || Json(openapi::document())),
    }
}

fn no_route(status: StatusCode, cause: String) -> Problem {
    Problem::new(status, format!("{cause}; try GET /v1/self or POST /v1/groups/world/allreduce"))
}
