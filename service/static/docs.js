// Only a caller with a key is told of the models, so the document is fetched again for each key.
let key;
const thenReload = (keyOf) => (action, system) => (given) => {
  action(given);
  key = keyOf(given);
  system.specActions.download();
};
const wrapActions = {
  authorize: thenReload((given) => given.key?.value),
  logout: thenReload(() => undefined),
};

SwaggerUIBundle({
  dom_id: "#swagger-ui",
  url: "openapi.json",
  tryItOutEnabled: true,
  displayRequestDuration: true,
  plugins: [{ statePlugins: { auth: { wrapActions } } }],
  requestInterceptor(request) {
    if (!request.loadSpec) {
      // The document's paths start at the service, which a proxy may have put under a prefix.
      request.url = new URL(request.url.replace(location.origin, "."), location).href;
    } else if (key) {
      request.headers.Authorization = `Bearer ${key}`;
    }
    return request;
  },
});
