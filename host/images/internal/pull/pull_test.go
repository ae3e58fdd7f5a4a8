package pull

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/images/internal/registries"
)

func plan(t *testing.T, text string) Plan {
	t.Helper()
	file, err := registries.Parse("r.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return Plan{File: file}
}

func start(t *testing.T, p Plan) *Proxy {
	proxy, err := Listen(Options{Plan: p, Bytes: NewCounter(), Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	go proxy.Serve(ctx)
	return proxy
}

// get does as containerd does, for a pod with the login in form. It returns the status line and the body.
func get(t *testing.T, p *Proxy, path string, form url.Values, header ...string) string {
	t.Helper()
	response, err := http.PostForm(p.url()+tokenPath, form)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	var token struct {
		Text string `json:"access_token"`
	}
	if err := json.NewDecoder(response.Body).Decode(&token); err != nil {
		t.Fatal(err)
	}
	request, _ := http.NewRequest(http.MethodGet, p.url()+path, nil)
	for pair := range slices.Chunk(append([]string{"Authorization", "Bearer " + token.Text, secretHeader, p.secret}, header...), 2) {
		request.Header.Set(pair[0], pair[1])
	}
	if response, err = http.DefaultClient.Do(request); err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return response.Status + ": " + string(body)
}

// tokenRegistry lets each user have the repositories under their name. It sends blobs on to a store that takes no token.
func tokenRegistry(t *testing.T) string {
	store := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader("0123456789"+r.Header.Get("Authorization")+r.Header.Get(secretHeader)))
	}))
	t.Cleanup(store.Close)
	registry := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		user, password, _ := r.BasicAuth()
		switch parts := strings.Split(r.URL.Path, "/"); {
		case parts[1] == "token" && r.PostFormValue("refresh_token") == "refresh":
			fmt.Fprint(w, `{"access_token": "node"}`)
		case parts[1] == "token" && password == "right":
			fmt.Fprintf(w, `{"token": %q}`, user)
		case parts[1] == "token":
			http.Error(w, `{"errors": [{"message": "not `+password+`"}]}`, http.StatusUnauthorized)
		case r.Header.Get("Authorization") != "Bearer "+parts[2]:
			w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s/token",scope="repository:%s:pull"`, r.Host, parts[2]))
			w.WriteHeader(http.StatusUnauthorized)
		case parts[4] == "blobs":
			http.Redirect(w, r, store.URL, http.StatusTemporaryRedirect)
		case parts[5] == "absent":
			http.NotFound(w, r)
		default:
			w.Header().Set("Content-Type", "application/vnd.oci.image.manifest.v1+json")
			fmt.Fprint(w, r.URL)
		}
	}))
	t.Cleanup(registry.Close)
	return registry.Listener.Addr().String()
}

func TestRequestsReachARegistryThatGivesTokens(t *testing.T) {
	host := tokenRegistry(t)
	pod := func(password string) url.Values { return url.Values{"username": {"pod"}, "password": {password}} }
	refused := "403 " + host + ": it answered 401 Unauthorized; check the image's name, and this host's auth in private-registry or the pod's imagePullSecrets: "
	for _, login := range []string{"username: node, password: right", "identity_token: refresh"} {
		p := start(t, plan(t, fmt.Sprintf("{mirrors: {a.example: {endpoint: [%q], rewrite: {'^library/': node/, '^up': ..}}}, configs: {%[1]q: {auth: {%s}}}}", host, login)))
		for _, c := range []struct {
			path   string
			form   url.Values
			header []string
			want   string
		}{
			{path: "library/app/manifests/1", want: "200 OK: /v2/node/app/manifests/1?ns=a.example"},
			{path: "library/app/manifests/1", form: pod("wrong"), want: "200 OK: /v2/node/app/manifests/1?ns=a.example"},
			{path: "library/app/manifests/absent", want: "404 Not Found: "},
			{path: "library/app/blobs/sha256:0", header: []string{"Range", "bytes=4-"}, want: "206 Partial Content: 456789"},
			{path: "library/app/manifests/1", header: []string{secretHeader, "a guess"}, want: "403 only this node's containerd may pull here: "},
			{path: "library/app/manifests/1", header: []string{"Authorization", ""}, want: "401 Unauthorized: "},
			{path: "up/app/manifests/1", want: `502 a rewrite in private-registry turns up/app into "../app", which is no repository's name: `},
			{path: "pod/app/manifests/1", form: pod("right"), want: "200 OK: /v2/pod/app/manifests/1?ns=a.example"},
			{path: "pod/app/manifests/1", want: refused},
			{path: "pod/app/manifests/1", form: pod("wrong"), want: refused},
		} {
			if got := get(t, p, "/mirror-1/v2/"+c.path+"?ns=a.example", c.form, c.header...); got != c.want {
				t.Errorf("%s, %s, %v: got %q, want %q", login, c.path, c.form, got, c.want)
			}
		}
		if len(p.Faults()) != 1 {
			t.Errorf("after a refusal the faults are %q", p.Faults())
		}
		if got := get(t, p, "/registry/v2/node/app/manifests/1?ns="+host, nil); got != "200 OK: /v2/node/app/manifests/1" || p.Faults() != nil {
			t.Errorf("from the registry itself: %q, and the faults are %q", got, p.Faults())
		}
	}
}

func TestAnUnknownCAIsNamedWithItsCure(t *testing.T) {
	registry := httptest.NewUnstartedServer(http.NotFoundHandler())
	registry.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelDebug)
	registry.StartTLS()
	defer registry.Close()
	p := start(t, plan(t, "mirrors: {'*': {endpoint: ['"+registry.URL+"']}}"))
	if got := get(t, p, "/mirror-1/v2/app/manifests/1?ns=a.example", nil); !strings.HasPrefix(got, "502 ") || !strings.Contains(got, "unknown authority; check this host's ca_file") {
		t.Errorf("got %q", got)
	}
}

func TestTheOrderOfSources(t *testing.T) {
	p := plan(t, "{mirrors: {a.example: {endpoint: [b, c]}, empty.example: }, configs: {login.example: }}")
	for _, c := range []struct {
		registry          string
		noDefault, shared bool
		want              string
	}{
		{"a.example", false, false, "mirror-1 mirror-2 registry"},
		{"a.example", false, true, "neighbours mirror-1 mirror-2 registry nodes"},
		{"a.example", true, true, "neighbours mirror-1 mirror-2 nodes"},
		{"empty.example", true, false, ""},
		{"login.example", true, true, "registry"},
	} {
		p.NoDefault, p.Shared = c.noDefault, c.shared
		var names []string
		for _, step := range p.Steps(c.registry) {
			if names = append(names, step.name); step.resolvesTags() == (step.name == "neighbours") {
				t.Errorf("%s resolves tags: %t", step.name, step.resolvesTags())
			}
		}
		if got := strings.Join(names, " "); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestTheOperatorsHostFoldersStayInUse(t *testing.T) {
	dir, theirs := t.TempDir(), t.TempDir()
	for _, path := range []string{dir + "/stale.example", theirs + "/kept.example", theirs + "/a.example_5000_"} {
		if err := os.Mkdir(path, 0o700); err != nil {
			t.Fatal(err)
		}
	}
	if err := start(t, plan(t, "mirrors: {'*': , 'a.example:5000': }")).WriteHosts(dir, theirs); err != nil {
		t.Fatal(err)
	}
	got, _ := filepath.Glob(dir + "/*")
	if link, _ := os.Readlink(dir + "/kept.example"); link != theirs+"/kept.example" || !slices.Equal(got, []string{dir + "/_default", dir + "/a.example:5000", dir + "/kept.example"}) {
		t.Errorf("got %q, and a link to %q", got, link)
	}
}
