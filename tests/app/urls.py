from testproject.urls import urlpatterns as shop_urls

urlpatterns = [*shop_urls]
