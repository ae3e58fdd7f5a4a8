// Package admin is the local API between a running process and the commands. It
// is JSON over HTTP, on a Unix socket that only the process's user can open.
package admin

import (
	"log/slog"
	"net/http"
	"os"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/internal/startup"
)

// Module serves every Route in the graph. The socket opens first, so that a command
// can tell a slow start from no server. The routes follow once all else has started.
var Module = fx.Options(
	fx.Module("admin", fx.Provide(NewServer), fx.Invoke(listen)),
	fx.Invoke(mount),
)

// Route is one endpoint. Pattern is a path, or any pattern of http.ServeMux.
type Route struct {
	Pattern string
	Handler http.Handler
	// Early routes are served during start-up too, so they must need no OnStart to have run.
	Early bool
}

// Out adds a Route to the socket.
type Out struct {
	fx.Out
	Route Route `group:"admin"`
}

// Outs adds several.
type Outs struct {
	fx.Out
	Routes []Route `group:"admin,flatten"`
}

// Socket returns where a process in the role listens.
func Socket(dir datadir.Dir, role config.Role) string {
	if role == config.RoleAgent {
		return dir.Path("agent", "admin.sock")
	}
	return dir.AdminSocket()
}

// Find returns the socket of the process that used the directory last, or the server's if none is there.
func Find(dir datadir.Dir) string {
	server, agent := Socket(dir, config.RoleServer), Socket(dir, config.RoleAgent)
	if ofAgent, err := os.Stat(agent); err == nil {
		if ofServer, err := os.Stat(server); err != nil || ofAgent.ModTime().After(ofServer.ModTime()) {
			return agent
		}
	}
	return server
}

func listen(lc fx.Lifecycle, server *Server, cfg *config.Config, dir datadir.Dir, log *slog.Logger) {
	open := func() error { return server.Listen(Socket(dir, cfg.Role), log) }
	startup.Add(lc, startup.Step{Name: "admin socket", Gives: startup.Base}).Append(fx.StartStopHook(open, server.Close))
}

type mountParams struct {
	fx.In
	Lifecycle fx.Lifecycle
	Server    *Server
	Routes    []Route `group:"admin"`
}

func mount(p mountParams) {
	p.Server.mountEarly(p.Routes)
	startup.Add(p.Lifecycle, startup.Step{Name: "admin routes", Needs: startup.AllStarted, Gives: startup.Reporting}).
		Append(fx.StartStopHook(func() { p.Server.Mount(p.Routes) }, p.Server.Close))
}
