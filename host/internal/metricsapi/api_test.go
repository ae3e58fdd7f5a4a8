package metricsapi

import (
	"context"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/sdk"
)

func TestTheAPIAnswersFromThePodsOwnNode(t *testing.T) {
	index := routes.NewIndex(slog.New(slog.DiscardHandler), routes.Networks{})
	for _, name := range []string{"a", "b", "lost"} {
		index.SetNode(&routes.Node{Name: name, Names: []string{name}, Labels: sdk.NewLabels(map[string]string{"site": name})})
	}
	for name, node := range map[string]string{"web": "a", "till": "lost"} {
		index.SetPod(&routes.Pod{Identity: controllers.Identity{Namespace: "shop", Name: name}, Node: node, Labels: sdk.NewLabels(map[string]string{"app": name})})
	}
	// Both nodes claim pod web.
	usages := map[string]usage{"a": parsed(t, page(1020, 0, 110)), "b": parsed(t, page(1020, 0, 180))}
	for _, u := range usages {
		u.rateSince(parsed(t, page(1000, 0, 100)))
	}
	var read sync.Map
	synced := make(chan struct{})
	handler := api{index: index, synced: synced, cache: newCache(func(_ context.Context, node *routes.Node, _ usage) (usage, error) {
		read.Store(node.Name, true)
		return usages[node.Name], nil
	}, func(node *routes.Node) (time.Duration, error) {
		if node.Name == "lost" {
			return 0, errCutOff
		}
		return time.Minute, nil
	})}.handler()
	check := func(path string, status int, want, unwanted string) {
		t.Helper()
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/apis/"+groupVersion+path, nil))
		if body := response.Body.String(); response.Code != status || !strings.Contains(body, want) || unwanted != "" && strings.Contains(body, unwanted) {
			t.Errorf("%s: %d %s", path, response.Code, body)
		}
	}

	check("", 200, "PodMetrics", "watch")
	check("/nodes", 503, "still starting", "")
	close(synced)
	const webUsage = `"window":"20s","containers":[{"name":"main","usage":{"cpu":"500m","memory":"1Mi"}}]`
	check("/namespaces/shop/pods", 200, webUsage, "till")
	if _, asked := read.Load("b"); asked {
		t.Error("a node without those pods was read")
	}
	check("/nodes?labelSelector=site%3Db", 200, `{"cpu":"8","memory":"1Gi"}`, `"a"`)
	check("/nodes", 200, `{"cpu":"1","memory":"1Gi"}`, "lost")
	check("/namespaces/shop/pods/web", 200, webUsage, "")
	check("/pods?fieldSelector=spec.nodeName%3Da", 200, `"labels":{"app":"web"}`, "")
	check("/pods?labelSelector=app%3Dother", 200, `"items":[]`, "")
	check("/namespaces/other/pods", 200, `"items":[]`, "")
	check("/nodes/lost", 404, "no metrics for lost: its agent is not connected", "")
	check("/namespaces/shop/pods/till", 404, "node lost: its agent", "")
	check("/nodes/absent", 404, "not found", "")
	check("/pods?fieldSelector=status.phase%3DRunning", 400, "only by metadata.name", "")
	check("/pods?labelSelector=a%3D%3D%3D", 400, "BadRequest", "")
	check("/pods?watch=true", 405, "watch", "")
}
