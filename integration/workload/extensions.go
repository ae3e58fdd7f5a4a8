package main

import (
	"encoding/json"
	"fmt"
	"net/http"
)

// admit allows every object but those with the label forbidden=true.
func admit(name string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var review struct {
			Request struct {
				UID    string
				Object struct {
					Metadata struct{ Labels map[string]string }
				}
			}
		}
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		answer(w, `{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":%q,"allowed":%t,"status":{"message":%q}}}`,
			review.Request.UID, review.Request.Object.Metadata.Labels["forbidden"] != "true", "forbidden by "+name)
	}
}

// aggregatedAPI serves greetings.lab.test, to the API server's front proxy alone.
func aggregatedAPI(name string) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /apis/lab.test/v1", func(w http.ResponseWriter, _ *http.Request) {
		answer(w, `{"apiVersion":"v1","kind":"APIResourceList","groupVersion":"lab.test/v1",
			"resources":[{"name":"greetings","singularName":"greeting","kind":"Greeting","namespaced":false,"verbs":["get"]}]}`)
	})
	mux.HandleFunc("GET /apis/lab.test/v1/greetings/{name}", func(w http.ResponseWriter, r *http.Request) {
		answer(w, `{"apiVersion":"lab.test/v1","kind":"Greeting","metadata":{"name":%q},"from":%q,"to":%q}`,
			r.PathValue("name"), name, r.Header.Get("X-Remote-User"))
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if len(r.TLS.VerifiedChains) == 0 {
			http.Error(w, "no front proxy certificate", http.StatusUnauthorized)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

func answer(w http.ResponseWriter, format string, args ...any) {
	w.Header().Set("Content-Type", "application/json")
	_, _ = fmt.Fprintf(w, format, args...)
}
