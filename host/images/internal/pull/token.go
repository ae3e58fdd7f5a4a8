package pull

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	"github.com/postern-project/postern/host/images/internal/registries"
)

// containerd gives up a pod's login only to get a token. So the proxy asks it to get one, and makes the login the token.
const tokenPath = "/token"

func (p *Proxy) challenge(w http.ResponseWriter) {
	w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm=%q,service="postern"`, p.url()+tokenPath))
	w.WriteHeader(http.StatusUnauthorized)
}

func serveToken(w http.ResponseWriter, r *http.Request) {
	login := registries.Login{Username: r.PostFormValue("username"), Password: r.PostFormValue("password"), IdentityToken: r.PostFormValue("refresh_token")}
	text, _ := json.Marshal(login) // strings always encode
	w.Header().Set("Content-Type", "application/json")
	_, _ = fmt.Fprintf(w, `{"access_token": %q, "expires_in": 86400}`, base64.RawURLEncoding.EncodeToString(text))
}

func readToken(r *http.Request) (login registries.Login, ok bool) {
	text, err := base64.RawURLEncoding.DecodeString(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
	ok = err == nil && json.Unmarshal(text, &login) == nil
	return login, ok
}
