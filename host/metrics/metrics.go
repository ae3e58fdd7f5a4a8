// Package metrics holds the Prometheus registry, and serves it with the health
// probes on metrics-address.
package metrics

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/fx"
	"golang.org/x/net/netutil"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/startup"
)

// The port needs no credentials, so it must not use up the process's descriptors.
const (
	maxConnections = 64
	maxScrapes     = 8
)

// Module provides prometheus.Registerer. The port opens first, so that /healthz answers during a long start.
var Module = fx.Module("metrics",
	fx.Provide(fx.Annotate(NewRegistry, fx.As(new(prometheus.Registerer)), fx.As(new(prometheus.Gatherer)))),
	fx.Invoke(serve),
)

// NewRegistry returns a registry that holds the metrics of the process itself.
func NewRegistry(monitor *health.Monitor) *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		healthCollector{monitor},
	)
	return registry
}

// Handler serves /metrics, /healthz, /readyz and, if asked to, /debug/pprof/.
func Handler(gatherer prometheus.Gatherer, monitor *health.Monitor, withPprof bool) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(gatherer, promhttp.HandlerOpts{
		MaxRequestsInFlight: maxScrapes,
		ErrorHandling:       promhttp.ContinueOnError,
	}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		// Details name nodes and paths, so they are left to postern status.
		if report := monitor.Recent(); !report.Ready {
			http.Error(w, "not ready: "+strings.Join(report.Blockers(), ", "), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	})
	if withPprof {
		// pprof.Cmdline is left out: the command line may hold a token.
		mux.HandleFunc("GET /debug/pprof/", pprof.Index)
		mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	}
	return mux
}

func serve(lc fx.Lifecycle, cfg *config.Config, gatherer prometheus.Gatherer, monitor *health.Monitor, log *slog.Logger) {
	if cfg.MetricsAddress == "" {
		return
	}
	server := &http.Server{
		Handler:        Handler(gatherer, monitor, cfg.EnablePprof),
		ReadTimeout:    5 * time.Second,
		WriteTimeout:   30 * time.Second, // pprof adds a profile's length to it
		IdleTimeout:    5 * time.Second,
		MaxHeaderBytes: 16 << 10,
		ErrorLog:       slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	open := func() error { return listen(server, cfg.MetricsAddress, log) }
	startup.Add(lc, startup.Step{Name: "metrics port", Gives: startup.Base}).Append(fx.StartStopHook(open, server.Close))
}

func listen(server *http.Server, address string, log *slog.Logger) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("cannot serve metrics: %w; free that port, or set another metrics-address", err)
	}
	log.Info("Serving metrics and health probes", "address", listener.Addr().String())
	go func() {
		if err := server.Serve(netutil.LimitListener(listener, maxConnections)); !errors.Is(err, http.ErrServerClosed) {
			log.Error("The metrics port stopped answering", "error", err)
		}
	}()
	return nil
}
